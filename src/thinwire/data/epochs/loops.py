"""Where each loop over a loader begins: at a new epoch, unless a restore says otherwise."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

from thinwire.data.epochs.position import Position

Site = tuple[tuple[str, int], ...]

_SITE_FRAMES = 3
"""Enough to see past a progress bar or two."""


@dataclass
class Loop:
    site: Site
    start: Position
    start_steps: int
    was_restored: bool
    given: int = 0
    is_left: bool = False


@dataclass
class Loops:
    position: Position = dataclasses.field(default_factory=Position)
    steps: int = 0
    """Taken in this epoch."""
    cut_at: int | None = None
    """The steps after which the script last left an epoch, and went on to another."""
    is_restored: bool = False
    current: Loop | None = None
    """The latest loop, unless it has run to its end."""
    _trials: frozenset[Site] = frozenset()

    @property
    def epoch(self) -> int:
        loop = self.current
        return self.position.epoch + bool(loop and loop.is_left and not self.is_trial(None))

    @property
    def is_between_epochs(self) -> bool:
        """The latest loop has run to its end, or to where the script always leaves it."""
        return not self.current or self.steps == self.cut_at

    def is_trial(self, following: Site | None) -> bool:
        """Whether the current loop only tried a batch. One that the script repeats is real."""
        loop = self.current
        assert loop
        is_repeated = following == loop.site or following in self._trials
        return loop.given == 0 or (loop.given == 1 and not is_repeated)

    def begin(self, site: Site) -> Loop:
        self.current = Loop(site, self.position, self.steps, self.is_restored)
        return self.current

    def advance(self, position: Position) -> None:
        assert self.current
        self.position, self.is_restored = position, False
        self.steps += 1
        self.current.given += 1
        if self.current.given == 2:
            self._trials = frozenset()

    def take_back(self) -> None:
        loop, self.current = self.current, None
        assert loop
        self.position, self.steps = loop.start, loop.start_steps
        self.is_restored = loop.was_restored
        self._trials |= {loop.site} if loop.given else set()

    def next_epoch(self, *, is_cut: bool) -> None:
        self.cut_at = self.steps if is_cut else None
        self.position, self.steps = Position(self.position.epoch + 1), 0
        self.is_restored, self.current = False, None

    def to_data(self) -> dict[str, Any]:
        """A loop that was left goes on after a restore, unless the script always leaves there."""
        loop, position, steps = self.current, self.position, self.steps
        if loop and loop.is_left and loop.given and (position.ended or steps == self.cut_at):
            position, steps = Position(position.epoch + 1), 0
        return {**dataclasses.asdict(position), "steps": steps, "cut_at": self.cut_at}

    def restore(self, position: Position, state: Mapping[str, Any]) -> None:
        """A loop that is under way goes on from there."""
        self.position, self.steps = position, state["steps"] if position.done else 0
        self.cut_at, self.is_restored, self._trials = state["cut_at"], True, frozenset()
        if (loop := self.current) and not loop.is_left:
            loop.start, loop.start_steps, loop.was_restored = position, self.steps, True
            loop.given = 0
        else:
            self.current = None


def site_of(caller: FrameType | None) -> Site:
    places: list[tuple[str, int]] = []
    while caller and len(places) < _SITE_FRAMES:
        places.append((caller.f_code.co_filename, caller.f_lineno))
        caller = caller.f_back
    return tuple(places)
