"""What methods need to act around an optimizer's step."""

import functools
import itertools
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any
from weakref import WeakMethod, WeakValueDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from thinwire.sync.exchange import Group
from thinwire.sync.slots import Slot
from thinwire.sync.torch_internals import uncompiled

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def groups_in(optimizer: Optimizer, slots: Iterable[Slot]) -> dict[Slot, Group]:
    """Those of the slots that it holds, in their own order, which is the same on every rank."""
    # One that is found by a search may have failed in its constructor.
    groups = {p: group for group in getattr(optimizer, "param_groups", ()) for p in group["params"]}
    return {slot: groups[slot.trained] for slot in slots if slot.trained in groups}


def closure_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any] | None:
    """From the arguments that a step's pre-hook gets."""
    return args[1] if len(args) > 1 else kwargs.get("closure")


def run_closure(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """In a step's pre-hook: compute gradients now. Return arguments that will not do so again."""
    if closure := closure_in(args, kwargs):
        with torch.enable_grad():
            loss = closure()
        return args[:1], {"closure": lambda: loss}
    return args, kwargs


class StepListener:
    """Hears of every optimizer's step, so that one which a script builds later cannot slip by."""

    def listen(self) -> None:
        """For as long as it lives. These calls come before the optimizer's own hooks."""
        self._number = next(_numbers)
        _listeners()[self._number] = self

    def stop_listening(self) -> None:
        _listeners().pop(self._number, None)

    def before_step(self, optimizer: Optimizer, arguments: Arguments) -> Arguments:
        return arguments

    def after_step(self, optimizer: Optimizer) -> None:
        pass


_numbers = itertools.count()


@functools.cache
def _listeners() -> WeakValueDictionary[int, StepListener]:
    """In the order of their making, which is the same on every rank."""
    listeners = WeakValueDictionary[int, StepListener]()

    def before(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        for listener in list(listeners.values()):
            args, kwargs = listener.before_step(optimizer, (args, kwargs))
        return args, kwargs

    def after(optimizer: Optimizer, *_: object) -> None:
        for listener in list(listeners.values()):
            listener.after_step(optimizer)

    register_optimizer_step_pre_hook(uncompiled(before))
    register_optimizer_step_post_hook(uncompiled(after))
    return listeners


class WeakHook:
    """A hook that falls silent when its owner goes. Removing it then could upset a step."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = WeakMethod(method)

    def __call__(self, *args: Any) -> Any:
        return (alive := self._method()) and alive(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copied or pickled model gets a function that does nothing, and needs no thinwire.
        return getattr, (nullcontext(), "__exit__")


class HiddenGradients:
    """An optimizer passes over a parameter that has no gradient."""

    def __init__(self) -> None:
        self._hidden: dict[Tensor, Tensor | None] = {}

    def hide(self, param: Tensor) -> None:
        self._hidden[param], param.grad = param.grad, None

    def forget(self) -> None:
        """Those of a step that raised are out of date."""
        self._hidden = {}

    def restore(self, *_: object) -> None:
        while self._hidden:
            param, grad = self._hidden.popitem()
            param.grad = grad
