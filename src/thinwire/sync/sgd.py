"""Let DGC work with a stock `torch.optim.SGD`, which would otherwise apply momentum again."""

import inspect
from collections.abc import Iterator
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from thinwire.errors import UsageError, warn
from thinwire.sync.exchange import Group, Site, Step
from thinwire.sync.slots import Bucket, Slot
from thinwire.sync.stepping import Arguments, HiddenGradients, WeakHook, run_closure
from thinwire.sync.tamper import TamperCheck
from thinwire.sync.torch_internals import leave_unscaling_to_scaler, uncompiled

_REFRESHES_TO_FIND_OPTIMIZERS = 4
"""A script may build one after its first backward pass."""


def is_sgd(optimizer: Optimizer) -> bool:
    return inspect.unwrap(type(optimizer).step) is inspect.unwrap(SGD.step)


def require_sgd(site: Site) -> None:
    owners = dict.fromkeys(optimizer for optimizer, _, _ in site.memberships())
    if not owners and not site.training.discovered:
        raise UsageError(
            "dgc applies momentum itself, so it needs the optimizer of this model's parameters: "
            "compress(model, 'dgc', optimizer=torch.optim.SGD(model.parameters(), ...))"
        )
    for optimizer in owners:
        if not is_sgd(optimizer):
            raise UsageError(
                f"dgc works only with torch.optim.SGD, not {type(optimizer).__name__}. With any "
                "other optimizer use 'int4' or 'int8', or 'powersgd' to trade quality for bytes"
            )
        if any(group["dampening"] for group in optimizer.param_groups):
            raise UsageError("dgc does not support SGD's dampening; set it to 0, or use 'topk'")


class MomentumTakeover:
    """Steps the sparsified parameters in SGD's place, and hides their gradients from it.

    The optimizer's settings are only ever read, so schedulers and checkpoints see nothing odd.
    """

    def __init__(self, site: Site) -> None:
        self._site = site
        self._slots = {slot.param: slot for slot in site.slots}
        self._hooked: WeakSet[Optimizer] = WeakSet()
        self._hidden = HiddenGradients()
        self._tamper = TamperCheck(site.slots, _warn_of_edits)
        self.groups: dict[Slot, Group] = {}
        self._unstepped: set[Slot] = set()
        """Parameters whose gradient holds momentum that no step has applied yet."""
        self._refreshes = 0
        self.refresh()

    def refresh(self) -> None:
        self.groups = {}
        for optimizer, group, slot in self._site.memberships():
            if optimizer not in self._hooked:
                self._hook(optimizer)
            if not slot.is_vector:
                self.groups[slot] = group
        self._refreshes += 1
        if self._refreshes == _REFRESHES_TO_FIND_OPTIMIZERS:
            self._warn_of_strays()

    def take_buffers(self) -> Iterator[tuple[Slot, Tensor]]:
        """Momentum that a dense run has left in SGD, where no weight decay keeps its buffer alive.

        It would cost two passes a step for ever, and slow ones once it had decayed to subnormals.
        """
        for optimizer, group, slot in self._site.memberships():
            if slot in self.groups and not group["weight_decay"]:
                buffer = optimizer.state.get(slot.param, {}).pop("momentum_buffer", None)
                if buffer is not None:
                    yield slot, -buffer if group["maximize"] else buffer

    def give_back_buffers(self) -> None:
        for optimizer, group, slot in self._site.memberships():
            if group["momentum"] and optimizer.state.get(slot.param) == {}:
                optimizer.state[slot.param]["momentum_buffer"] = torch.zeros_like(slot.param)

    def _warn_of_strays(self) -> None:
        strays = (s for s in self._site.slots if not s.is_vector and s not in self.groups)
        if stray := next(strays, None):
            warn(
                f"dgc knows no SGD that holds {stray.name}, so that is sent as plain top-k, "
                "without momentum correction. Give compress() all of the model's optimizers; "
                "with any but SGD, use 'int4'."
            )

    def expect(self, bucket: Bucket, step: Step) -> None:
        for slot, grad in bucket.grads.items():
            if slot in self.groups:
                self._unstepped.add(slot)
                self._tamper.record(slot, grad, step)

    def _hook(self, optimizer: Optimizer) -> None:
        require_sgd(self._site)
        self._hooked.add(optimizer)
        leave_unscaling_to_scaler(optimizer)
        optimizer.register_step_pre_hook(WeakHook(self._before_step))
        optimizer.register_step_post_hook(WeakHook(self._after_step))
        optimizer.register_state_dict_post_hook(_add_missing_buffers)

    @uncompiled
    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments:
        args, kwargs = run_closure(args, kwargs)
        self._hidden.forget()
        for group in optimizer.param_groups:
            for param in group["params"]:
                if (slot := self._slots.get(param)) not in self._unstepped:
                    continue
                self._unstepped.remove(slot)
                if param.grad is not None:
                    self._tamper.compare(slot)
                    descend(param, group, optimizer.state[param])
                    self._hidden.hide(param)
        return args, kwargs

    @uncompiled
    def _after_step(self, *_: object) -> None:
        self._hidden.restore()


def _warn_of_edits() -> None:
    warn(
        "gradients changed between backward() and optimizer.step(). Under dgc, .grad holds "
        "momentum gathered over many steps, so clip_grad_norm_ clips the wrong quantity: "
        "remove it and use 'dgc:clip=MAX_NORM'. If you use a GradScaler, pass it as "
        "compress(..., scaler=scaler)."
    )


def _add_missing_buffers(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """A fused SGD that resumes without dgc needs a buffer for all parameters or for none."""
    for group, numbered in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        for param, number in zip(group["params"], numbered["params"], strict=True):
            if group["momentum"] and saved["state"].get(number) == {}:
                saved["state"][number] = {"momentum_buffer": torch.zeros_like(param)}


@torch.no_grad()
def descend(param: Tensor, group: Group, state: dict[str, Tensor]) -> None:
    """SGD's step when the gradient already holds its momentum.

    Momentum is linear, so SGD's buffer goes on carrying the rest: weight decay, and with it
    whatever an earlier dense run left there.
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
