"""Ranks train apart, and exchange one fragment of the model after another as each falls due."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from thinwire.codecs import Blocks
from thinwire.sync.encoded import Encoded
from thinwire.sync.exchange import Exchange, Site, Step, Uncompressed
from thinwire.sync.memory import NoMemory
from thinwire.sync.pipeline import Pipeline, Stages, Until
from thinwire.sync.slots import SHARED, Slot, in_batches
from thinwire.sync.updates.local import Local, through
from thinwire.sync.updates.weights import Weights, read


@dataclass
class _Flight:
    """An exchange that goes on beside training. After a resume it has to be launched again."""

    slots: list[Slot]
    steps_left: int
    stages: Stages | None = None
    until: Until | None = None


class Apart(Local):
    keeps_weights_apart = True

    def __init__(
        self, site: Site, name: str, *, interval: int, fragments: int, overlap: int
    ) -> None:
        super().__init__(site, name)
        self.interval, self._overlap = interval, overlap
        self.after_each_step: Callable[[Optimizer], None] | None = None
        self._weights = Weights(site)
        self._fragments = _divided(site.slots, fragments)
        self._waits = {
            slot: number * interval // fragments
            for number, fragment in enumerate(self._fragments, 1)
            for slot in fragment
        }
        """Steps until each parameter is next sent."""
        self._flights: list[_Flight] = []
        self._is_lined_up = self._has_moved = False

    @abstractmethod
    def _round(self, slots: list[Slot]) -> Stages:
        """Exchange these parameters' updates, and apply the result.

        If it overlaps with training, it changes nothing until after a last pause of `LAST_BUCKET`.
        It can then be started afresh at any time, so a checkpoint needs none of its messages.
        """

    def _prepare(self, slots: list[Slot]) -> None:
        """Put in the slots' state whatever a round must remember of the moment that it starts."""

    def _unsent(self, slot: Slot) -> Tensor:
        return read(slot) - slot.flat(SHARED)

    def begin(self, step: Step) -> None:
        super().begin(step)
        self._catch_up()
        for flight in self._flights:
            if flight.stages and flight.until is Until.NEXT_BUCKET:
                flight.until = next(flight.stages)

    def synced(self) -> AbstractContextManager[None]:
        return self._weights.shared()

    @torch.no_grad()
    def flush(self, *, exactly: bool = False) -> None:
        self._weights.require_own("flush()")
        self._catch_up()
        self._land_all()
        if self._has_moved:
            self._has_moved = False
            self._meet(exactly=exactly)

    def _meet(self, *, exactly: bool) -> None:
        """Add the mean of all that is unsent to the shared weights, and go on from those."""
        exchange: Exchange = Uncompressed(self.site)
        if not exactly:
            exchange = Encoded(self.site, Blocks(4), vectors=Blocks(8), memory=NoMemory())
        for slots in in_batches(self.site.slots):
            unsent = {slot: self._unsent(slot) for slot in slots}
            Pipeline.finish(through(exchange, unsent))
            for slot, mean in unsent.items():
                slot.param.data.copy_(slot.shaped(slot.flat(SHARED).add_(mean)))

    def retire(self) -> dict[Slot, Tensor]:
        """What is unsent here is not gradients, so flush first."""
        self._flights = []
        return {}

    def progress(self) -> dict[str, Any]:
        return {
            "started": not self._weights.are_new(),
            "moved": self._has_moved,
            "waits": {slot.name: wait for slot, wait in self._waits.items()},
            "flights": [[[slot.name for slot in f.slots], f.steps_left] for f in self._flights],
        }

    def resume(self, progress: Mapping[str, Any]) -> None:
        self._weights.resume(has_started=progress["started"])
        self._is_lined_up, self._has_moved = False, progress["moved"]
        for slot, wait in self._waits.items():
            self._waits[slot] = min(progress["waits"].get(slot.name, wait), self.interval)
        flights = [
            _Flight([slot for slot in self.site.slots if slot.name in names], steps_left)
            for names, steps_left in progress["flights"]
        ]
        # With a shorter overlap than before, the next round sends what these would have.
        self._flights = [f for f in flights if f.slots and f.steps_left <= self._overlap]

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        self._weights.require_own("optimizer.step()")

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if not (stepped := self._take_unstepped(optimizer)):
            return
        self._has_moved = True
        with torch.no_grad(), torch.autocast(self.site.device.type, enabled=False):
            for flight in [each for each in self._flights if each.slots[0] in stepped]:
                flight.steps_left -= 1
                if not flight.steps_left:
                    self._land(flight)
            for slot in stepped:
                self._waits[slot] = self._waits[slot] - 1 or self.interval
            if due := [slot for slot in stepped if self._waits[slot] == self.interval]:
                self._send(due)
            if self.after_each_step:
                self.after_each_step(optimizer)

    def _catch_up(self) -> None:
        """With whatever the script has loaded since the last step."""
        if self._weights.are_new():
            self._weights.start()
            self._flights, self._is_lined_up, self._has_moved = [], False, False
        self._weights.go_on()
        if not self._is_lined_up:
            self._is_lined_up = True
            self._weights.line_up()
        for flight in self._flights:
            if not flight.stages:
                counted = self.site.channel.bytes_sent
                self._launch(flight)
                self.site.channel.bytes_sent = counted  # The saved counters have these.

    def _send(self, slots: list[Slot]) -> None:
        self._prepare(slots)
        if self._overlap:
            self._flights.append(_Flight(slots, self._overlap))
            self._launch(self._flights[-1])
            return
        pipeline = Pipeline()
        for batch in in_batches(slots):
            pipeline.start(self._round(batch))
        pipeline.drain()

    def _launch(self, flight: _Flight) -> None:
        flight.stages = self._round(flight.slots)
        flight.until = next(flight.stages)

    def _land_all(self) -> None:
        while self._flights:
            self._land(self._flights[0])

    def _land(self, flight: _Flight) -> None:
        self._flights.remove(flight)
        assert flight.stages
        Pipeline.finish(flight.stages)


def _divided(slots: list[Slot], count: int) -> list[list[Slot]]:
    """Fragments of about one size. Like layers fall to them in turn."""
    loads, fragments = [0] * count, [list[Slot]() for _ in range(count)]
    for slot in sorted(slots, key=lambda slot: -slot.numel):
        lightest = loads.index(min(loads))
        loads[lightest] += slot.numel
        fragments[lightest].append(slot)
    return fragments
