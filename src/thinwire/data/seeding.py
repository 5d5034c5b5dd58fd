"""Give each sample its own random numbers, without paying for generators that it never uses."""

from collections.abc import Callable
from typing import TypeVar

from thinwire.basics.randomness import SOURCES, Source, seed_all

T = TypeVar("T")

_WORTH_WATCHING = 8
"""In a smaller batch, seeding every generator costs less than checking on the idle ones."""


class Seeder:
    """The result is always that of seeding all three generators before every sample.

    That would cost a tenth of a small JPEG's decoding. So the first batch shows which of them the
    dataset draws from. The others are only watched, and a batch that touches one is loaded again.
    """

    def __init__(self) -> None:
        self._used: set[str] | None = None

    def run(self, samples: int, load: Callable[[Callable[[int], object]], T]) -> T:
        """`load` calls the function that it is given before each sample, with that one's seed."""
        if samples < _WORTH_WATCHING:
            return load(seed_all)
        if self._used is None:
            return self._observe(load)
        while True:
            marks = {name: SOURCES[name].mark() for name in SOURCES.keys() - self._used}
            result = load(_seeder_of([SOURCES[name] for name in self._used]))
            if not (touched := _changed(marks)):
                return result
            self._used |= touched

    def _observe(self, load: Callable[[Callable[[int], object]], T]) -> T:
        used = {"torch"}  # It is cheap, and `torch.initial_seed()` reads it without a draw.
        marks: dict[str, object] = {}

        def seed(value: int) -> None:
            used.update(_changed(marks))
            seed_all(value)
            marks.update({name: source.mark() for name, source in SOURCES.items()})

        result = load(seed)
        self._used = used | _changed(marks)
        return result


def _changed(marks: dict[str, object]) -> set[str]:
    return {name for name, mark in marks.items() if SOURCES[name].mark() != mark}


def _seeder_of(sources: list[Source]) -> Callable[[int], object]:
    if len(sources) == 1:
        return sources[0].seed
    return lambda seed: [source.seed(seed) for source in sources]
