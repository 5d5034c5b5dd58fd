"""A method that follows a script's own objects, which it may edit between steps."""

from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass

import torch
from torch import Tensor

from thinwire.errors import UsageError
from thinwire.sync.context import Context
from thinwire.sync.methods.options import Method
from thinwire.sync.params import ParamState
from thinwire.sync.strategy import Step, Strategy

Stores = Mapping[str, MutableMapping[str, Tensor]]
"""For each key of state, the dict by parameter name in which a script looks for it."""


@dataclass(frozen=True, kw_only=True)
class LiveMethod(Method):
    current: Callable[[], Method]
    stores: Callable[[], Stores]

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.current().name

    def __str__(self) -> str:
        return str(self.current())

    def _strategy(self, context: Context) -> Strategy:
        return _LiveStrategy(context, self)


class _LiveStrategy(Strategy):
    def __init__(self, context: Context, live: LiveMethod) -> None:
        self._context, self._live = context, live
        self._method: Method | None = None
        self._catch_up()

    def begin(self, step: Step) -> None:
        self._catch_up()
        super().begin(step)

    def _catch_up(self) -> None:
        if (method := self._live.current()) != self._method:
            self._method = method
            super().__init__(method._strategy(self._context).reducer)
        for key, store in self._live.stores().items():
            for param in self._context.params:
                if key in param.state and store.get(param.name) is not param.state[key]:
                    self._adopt(param, key, store.get(param.name))
                    store[param.name] = param.state[key]

    @torch.no_grad()
    def _adopt(self, param: ParamState, key: str, given: Tensor | None) -> None:
        """The script has loaded a checkpoint into its dict, or cleared it."""
        if given is None:
            param.state[key].zero_()
        elif given.numel() == param.numel:
            param.state[key].copy_(given.reshape(param.tensor.shape))
        else:
            raise UsageError(
                f"the memory holds shape {list(given.shape)} for {param.name}, whose gradient has "
                f"shape {list(param.tensor.shape)}"
            )
