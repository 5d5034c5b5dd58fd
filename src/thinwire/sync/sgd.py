"""Let DGC work with a stock `torch.optim.SGD`, which would otherwise apply momentum again."""

import inspect
from collections.abc import Iterator
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from thinwire.errors import UsageError
from thinwire.sync.exchange import Group, Site, Step
from thinwire.sync.slots import Bucket, Slot
from thinwire.sync.stepping import (
    Arguments,
    HiddenGradients,
    StepListener,
    WeakHook,
    closure_in,
    groups_in,
    run_closure,
)
from thinwire.sync.tamper import TamperCheck
from thinwire.sync.torch_internals import leave_unscaling_to_scaler, uncompiled

_EDITED_GRADIENTS = (
    "gradients changed between backward() and optimizer.step(). Under dgc, .grad holds momentum "
    "gathered over many steps, so clip_grad_norm_ clips the wrong quantity: remove it and use "
    "'dgc:clip=MAX_NORM'. For any other change to the gradients, use 'int4'"
)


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
        _require_plain_sgd(optimizer)


def _require_plain_sgd(optimizer: Optimizer) -> None:
    if not is_sgd(optimizer):
        raise UsageError(
            f"dgc works only with torch.optim.SGD, not {type(optimizer).__name__}. With any "
            "other optimizer use 'int4' or 'int8', or 'powersgd' to trade quality for bytes"
        )
    if any(group["dampening"] for group in optimizer.param_groups):
        raise UsageError("dgc does not support SGD's dampening; set it to 0, or use 'topk'")


class MomentumTakeover(StepListener):
    """Steps the sparsified parameters in SGD's place, and hides their gradients from it.

    The optimizer's settings are only ever read, so schedulers and checkpoints see nothing odd.
    """

    def __init__(self, site: Site) -> None:
        self._site = site
        self._matrices = [slot for slot in site.slots if not slot.is_vector]
        self._known: WeakSet[Optimizer] = WeakSet()
        self._owners: dict[Slot, Optimizer] = {}
        """The optimizer that last stepped each, whose momentum the next exchange applies."""
        self._hidden = HiddenGradients()
        self._tamper = TamperCheck(site.slots)
        self.groups: dict[Slot, Group] = {}
        self._unstepped: set[Slot] = set()
        """Parameters whose gradient holds momentum that no step has applied yet."""
        self.refresh()
        self.listen()
        site.cleanup.callback(self.stop_listening)

    def refresh(self) -> None:
        """Groups are looked up afresh, since `load_state_dict` replaces them."""
        for optimizer, _, slot in reversed(list(self._site.memberships())):  # The newest first.
            if not slot.is_vector and slot not in self._owners:
                self._adopt(optimizer)
                self._owners[slot] = optimizer
        self.groups = {
            slot: group
            for optimizer in dict.fromkeys(self._owners.values())
            for slot, group in groups_in(optimizer, self._matrices).items()
            if self._owners.get(slot) is optimizer
        }

    def take_buffers(self) -> Iterator[tuple[Slot, Tensor]]:
        """Momentum that a dense run has left in SGD, where no weight decay keeps its buffer alive.

        It would cost two passes a step for ever, and slow ones once it had decayed to subnormals.
        """
        for slot, group in self.groups.items():
            if not group["weight_decay"]:
                buffer = self._owners[slot].state.get(slot.param, {}).pop("momentum_buffer", None)
                if buffer is not None:
                    yield slot, -buffer if group["maximize"] else buffer

    def retire(self) -> None:
        """Leave SGD to step by itself again."""
        self.stop_listening()
        self._unstepped = set()
        for slot, group in self.groups.items():
            state = self._owners[slot].state
            if group["momentum"] and state.get(slot.param) == {}:
                state[slot.param]["momentum_buffer"] = torch.zeros_like(slot.param)

    def expect(self, bucket: Bucket, step: Step) -> None:
        for slot, grad in bucket.grads.items():
            if slot in self.groups:
                self._unstepped.add(slot)
                self._tamper.record(slot, grad, step)

    def before_step(self, optimizer: Optimizer, arguments: Arguments) -> Arguments:
        """One that the script has built since is hooked here, in time for this very step."""
        if optimizer not in self._known and (held := groups_in(optimizer, self._matrices)):
            is_spoken_for = held.keys() <= self._owners.keys()
            if is_spoken_for and self._unstepped.isdisjoint(held) and not closure_in(*arguments):
                return arguments  # Its gradients are not from an exchange.
            self._adopt(optimizer)
            for slot in held.keys() & self._owners.keys():
                if not optimizer.state.get(slot.param):  # A new one starts without momentum.
                    slot.state["velocity"].zero_()
        return arguments

    def _adopt(self, optimizer: Optimizer) -> None:
        if optimizer not in self._known:
            _require_plain_sgd(optimizer)
            self._known.add(optimizer)
            leave_unscaling_to_scaler(optimizer)
            optimizer.register_step_pre_hook(WeakHook(self._step_in_its_place))
            optimizer.register_step_post_hook(WeakHook(self._show_gradients))
            optimizer.register_state_dict_post_hook(_add_missing_buffers)

    @uncompiled
    def _step_in_its_place(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments:
        groups = groups_in(optimizer, self._matrices)
        self._owners |= dict.fromkeys(groups, optimizer)
        arguments = run_closure(args, kwargs)
        self._hidden.forget()
        due = [slot for slot in groups if slot in self._unstepped and slot.param.grad is not None]
        self._unstepped -= groups.keys()
        # Before it was adopted, a scaler may have left it to a fused one to unscale or skip.
        scale = getattr(optimizer, "grad_scale", None)
        if getattr(optimizer, "found_inf", False):
            return arguments
        if scale is None and self._tamper.finds_edits(due):
            raise UsageError(_EDITED_GRADIENTS)
        for slot in due:
            if scale is not None and slot.param.grad is not None:
                slot.param.grad.div_(scale)
            descend(slot.param, groups[slot], optimizer.state[slot.param])
            self._hidden.hide(slot.param)
        return arguments

    @uncompiled
    def _show_gradients(self, *_: object) -> None:
        self._hidden.restore()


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
