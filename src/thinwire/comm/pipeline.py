"""Overlap each bucket's collectives with the backward pass, without threads or callbacks.

Backends pair collectives by the order in which ranks launch them. One launched from a future's
callback starts whenever the previous one happens to end, so it can meet another bucket's and mix
gradients silently; waiting in a callback deadlocks gloo. Here a bucket's exchange is a generator
that pauses after each launch, and only the hook resumes it. The order then follows from the
buckets alone, and on a GPU everything runs on the stream that made the gradients.
"""

import enum
from collections.abc import Generator
from typing import TypeVar

T = TypeVar("T")


class Until(enum.Enum):
    """How long an exchange pauses before it waits for its collective."""

    NEXT_BUCKET = enum.auto()
    """It has more to launch, or scratch memory to release."""

    LAST_BUCKET = enum.auto()
    """Nothing depends on it, so the backward pass need never stall for it."""


Stages = Generator[Until, None, None]


class Pipeline:
    def __init__(self) -> None:
        self._paused: dict[Stages, Until] = {}

    def start(self, stages: Stages) -> None:
        self.wait_for_stages()
        self.advance(stages)

    def wait_for_stages(self) -> None:
        """Take each exchange that has more to launch one stage further."""
        for earlier, until in list(self._paused.items()):
            if until is Until.NEXT_BUCKET:
                self.advance(earlier)

    @staticmethod
    def finish(stages: Generator[Until, None, T]) -> T:
        """Run one exchange to its end, with nothing to overlap."""
        while True:
            try:
                next(stages)
            except StopIteration as end:
                return end.value

    def as_one(self) -> Stages:
        """All that are paused, advancing together, as one exchange for another pipeline."""
        while self._paused:
            soon = [each for each, until in self._paused.items() if until is Until.NEXT_BUCKET]
            yield Until.NEXT_BUCKET if soon else Until.LAST_BUCKET
            for stages in soon or list(self._paused):
                self.advance(stages)

    def drain(self) -> None:
        while self._paused:
            for stages in list(self._paused):
                self.advance(stages)

    def advance(self, stages: Stages) -> None:
        """Run it to its next pause. Unlike `start`, this waits for no earlier exchange."""
        try:
            self._paused[stages] = next(stages)
        except StopIteration:
            self._paused.pop(stages, None)
