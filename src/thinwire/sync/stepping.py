"""What methods need to act around an optimizer's step."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any
from weakref import WeakMethod

import torch
from torch import Tensor

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def run_closure(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """In a step's pre-hook: compute gradients now. Return arguments that will not do so again."""
    if closure := args[1] if len(args) > 1 else kwargs.get("closure"):
        with torch.enable_grad():
            loss = closure()
        return args[:1], {"closure": lambda: loss}
    return args, kwargs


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
