"""Let DGC work with a stock `torch.optim.SGD`, which would otherwise apply momentum again."""

import inspect
from collections.abc import Iterator
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from thinwire.errors import UsageError
from thinwire.sync.exchange import Site, Step
from thinwire.sync.slots import Bucket, Slot
from thinwire.sync.tamper import TamperCheck
from thinwire.sync.torch_internals import leave_unscaling_to_scaler

Group = dict[str, Any]


def require_sgd(site: Site) -> None:
    owners = dict.fromkeys(optimizer for optimizer, _, _ in _memberships(site))
    if not owners and not site.training.discovered:
        raise UsageError(
            "dgc applies momentum itself, so it needs the optimizer of this model's parameters: "
            "compress(model, 'dgc', optimizer=torch.optim.SGD(model.parameters(), ...))"
        )
    for optimizer in owners:
        if inspect.unwrap(type(optimizer).step) is not inspect.unwrap(SGD.step):
            raise UsageError(
                f"dgc works only with torch.optim.SGD, not {type(optimizer).__name__}. With any "
                "other optimizer use 'int4' or 'int8', or 'powersgd' to trade quality for bytes"
            )
        if any(group["dampening"] for group in optimizer.param_groups):
            raise UsageError("dgc does not support SGD's dampening; set it to 0, or use 'topk'")


def _memberships(site: Site) -> Iterator[tuple[Optimizer, Group, Slot]]:
    slots = {slot.param: slot for slot in site.slots}
    for optimizer in list(site.training.optimizers):
        for group in optimizer.param_groups:
            for param in group["params"]:
                if param in slots:
                    yield optimizer, group, slots[param]


class MomentumTakeover:
    """Steps the sparsified parameters in SGD's place, and hides their gradients from it.

    The optimizer's settings are only ever read, so schedulers and checkpoints see nothing odd.
    """

    def __init__(self, site: Site) -> None:
        self._site = site
        self._slots = {slot.param: slot for slot in site.slots}
        self._hooked: WeakSet[Optimizer] = WeakSet()
        self._hidden: dict[Tensor, Tensor] = {}
        self._tamper = TamperCheck(site.slots)
        self.groups: dict[Slot, Group] = {}
        self.unstepped: set[Slot] = set()
        """Parameters whose gradient holds momentum that no step has applied yet."""
        self.refresh()

    def refresh(self) -> None:
        """Look again: `load_state_dict` replaces groups, and `add_param_group` adds them."""
        self.groups = {}
        for optimizer, group, slot in _memberships(self._site):
            if optimizer not in self._hooked:
                self._hook(optimizer)
            if not slot.is_vector:
                self.groups[slot] = group

    def expect(self, bucket: Bucket, step: Step) -> None:
        for slot, grad in bucket.grads.items():
            if slot in self.groups:
                self.unstepped.add(slot)
                self._tamper.record(slot, grad, step)

    def _hook(self, optimizer: Optimizer) -> None:
        require_sgd(self._site)
        self._hooked.add(optimizer)
        leave_unscaling_to_scaler(optimizer)
        self._site.cleanup.callback(optimizer.register_step_pre_hook(self._before_step).remove)
        self._site.cleanup.callback(optimizer.register_step_post_hook(self._after_step).remove)

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if closure := args[1] if len(args) > 1 else kwargs.get("closure"):
            with torch.enable_grad():
                loss = closure()
            args, kwargs = args[:1], {"closure": lambda: loss}
        self._hidden = {}
        for group in optimizer.param_groups:
            for param in group["params"]:
                if (slot := self._slots.get(param)) not in self.unstepped:
                    continue
                self.unstepped.remove(slot)
                if param.grad is not None:
                    self._tamper.compare(slot)
                    _descend(param, group, optimizer.state[param])
                    self._hidden[param], param.grad = param.grad, None
        return args, kwargs

    def _after_step(self, *_: object) -> None:
        while self._hidden:
            param, grad = self._hidden.popitem()
            param.grad = grad


@torch.no_grad()
def _descend(param: Tensor, group: Group, state: dict[str, Tensor]) -> None:
    """SGD's step when the gradient already holds its momentum.

    Momentum is linear, so SGD's buffer goes on carrying the rest: weight decay, and whatever an
    earlier dense run left in it.
    """
    assert param.grad is not None
    rate, momentum, decay = float(group["lr"]), group["momentum"], float(group["weight_decay"])
    buffer = state.get("momentum_buffer") if momentum else None
    if buffer is None and momentum and decay:
        buffer = state["momentum_buffer"] = torch.zeros_like(param)
    if buffer is not None:
        buffer.mul_(momentum).add_(param, alpha=decay)
    if decay and (buffer is None or group["nesterov"]):
        param.add_(param, alpha=-rate * decay)
    if buffer is not None:
        param.add_(buffer, alpha=-rate * (momentum if group["nesterov"] else 1))
    param.add_(param.grad, alpha=rate if group["maximize"] else -rate)
