"""Give each sample its own random numbers, without paying for generators that it never uses."""

import itertools
import random
from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np

from thinwire.basics.randomness import SOURCES, seed_all

T = TypeVar("T")
Seed = Callable[[int], object]

_DRAWS: dict[str, Callable[[], float]] = {"numpy": np.random.random, "python": random.random}
"""Torch's is not watched: it is cheap, and `torch.initial_seed()` reads it without a draw."""
_OBSERVED = 16
_WORTH_WATCHING = 8
"""In a smaller batch, seeding every generator costs less than checking on the idle ones."""


class Seeder:
    """The result is always that of seeding all three generators before every sample.

    That would cost a twentieth of a small JPEG's loading. So the first samples show which of them
    the dataset draws from. The others are watched, and a batch that touches one is loaded again.
    """

    def __init__(self) -> None:
        self._idle: set[str] | None = None

    def run(self, samples: int, load: Callable[[Seed], T]) -> T:
        """`load` calls the function that it is given before each sample, with that one's seed."""
        if samples < _WORTH_WATCHING:
            return load(seed_all)
        if self._idle is None:
            return self._observe(load)
        while True:
            for name in self._idle:
                SOURCES[name].seed(0)
            result = load(_seed_for([name for name in SOURCES if name not in self._idle]))
            if (idle := _untouched(self._idle, 0)) == self._idle:
                return result
            self._idle = idle

    def _observe(self, load: Callable[[Seed], T]) -> T:
        idle, latest, counter = set(_DRAWS), 0, itertools.count()
        seed_all(latest)

        def seed(value: int) -> None:
            nonlocal idle, latest
            if next(counter) <= _OBSERVED:
                idle = _untouched(idle, latest)
            latest = value
            seed_all(value)

        result = load(seed)
        self._idle = _untouched(idle, latest)
        return result


def _untouched(names: Iterable[str], seed: int) -> set[str]:
    """Those whose next number is still the first of that seed. Reading their state is slower."""
    upcoming = {name: _DRAWS[name]() for name in names}
    for name in upcoming:
        SOURCES[name].seed(seed)
    return {name for name, number in upcoming.items() if _DRAWS[name]() == number}


def _seed_for(names: list[str]) -> Seed:
    seeds = [SOURCES[name].seed for name in names]
    return seeds[0] if len(seeds) == 1 else lambda value: [seed(value) for seed in seeds]
