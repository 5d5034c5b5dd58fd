"""An exchange that follows a script's own objects, which it may edit between steps."""

from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass

import torch
from torch import Tensor

from thinwire.errors import UsageError
from thinwire.sync.exchange import Exchange, Site, Step
from thinwire.sync.options import Method
from thinwire.sync.pipeline import Stages
from thinwire.sync.slots import Bucket, Slot

Stores = Mapping[str, MutableMapping[str, Tensor]]
"""For each key of a slot's state, the dict by parameter name in which a script looks for it."""


@dataclass(frozen=True, kw_only=True)
class Followed(Method):
    current: Callable[[], Method]
    stores: Callable[[], Stores]

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.current().name

    def __str__(self) -> str:
        return str(self.current())

    def _exchange(self, site: Site) -> Exchange:
        return _Following(site, self)


class _Following(Exchange):
    def __init__(self, site: Site, followed: Followed) -> None:
        super().__init__(site)
        self._followed = followed
        self._method: Method | None = None
        self._catch_up()
        self.sets_results_aside = self._inner.sets_results_aside
        self.follows_steps = self._inner.follows_steps

    def begin(self, step: Step) -> None:
        self._catch_up()
        self._inner.begin(step)

    def run(self, bucket: Bucket, step: Step) -> Stages:
        return self._inner.run(bucket, step)

    def _catch_up(self) -> None:
        if (method := self._followed.current()) != self._method:
            self._method, self._inner = method, method._exchange(self.site)
            self.collective = self._inner.collective
        for key, store in self._followed.stores().items():
            for slot in self.site.slots:
                if key in slot.state and store.get(slot.name) is not slot.state[key]:
                    self._adopt(slot, key, store.get(slot.name))
                    store[slot.name] = slot.state[key]

    @torch.no_grad()
    def _adopt(self, slot: Slot, key: str, given: Tensor | None) -> None:
        """The script has loaded a checkpoint into its dict, or cleared it."""
        if given is None:
            slot.state[key].zero_()
        elif given.numel() == slot.numel:
            slot.state[key].copy_(given.reshape(slot.param.shape))
        else:
            raise UsageError(
                f"the memory holds shape {list(given.shape)} for {slot.name}, whose gradient has "
                f"shape {list(slot.param.shape)}"
            )
