"""Which runs a comparison makes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from thinwire.errors import UsageError
from thinwire.recipes.options import require_seed
from thinwire.sync.methods.spec import family

Rate = float | None
"""A learning rate. None leaves it to the recipe or the script."""


@dataclass(frozen=True)
class Trial:
    """One run."""

    method: str
    seed: int
    lr: Rate

    def __str__(self) -> str:
        return f"{self.method}, seed {self.seed}" + (f", lr {self.lr:g}" if self.lr else "")


@dataclass(frozen=True, kw_only=True)
class Plan:
    rates: Mapping[str, Sequence[Rate]]
    """Each method's spec, with the rates to try."""
    seeds: Sequence[int]
    all_rates: bool = False
    """Try each rate on every seed, and not only on the first."""

    @property
    def tuning_seeds(self) -> Sequence[int]:
        return self.seeds if self.all_rates else self.seeds[:1]

    @property
    def size(self) -> int:
        tuning, seeds = len(self.tuning_seeds), len(self.seeds)
        return sum(len(rates) * tuning + seeds - tuning for rates in self.rates.values())


def make_plan(
    methods: Sequence[str], seeds: Sequence[int], lr: Sequence[str], *, all_rates: bool
) -> Plan:
    if not methods or not seeds:
        raise UsageError(f"--{'seeds' if methods else 'methods'} needs at least one value")
    for seed in seeds:
        require_seed(seed)
    given: dict[str, list[Rate]] = {}
    for word in lr:
        name, _, numbers = word.rpartition("=")
        if name and name not in (*methods, *map(family, methods)):
            raise UsageError(
                f"--lr names {name!r}, which is not among --methods: {', '.join(methods)}"
            )
        given.setdefault(name, []).extend(_rate(number, word) for number in numbers.split(","))
    rates = {
        method: given.get(method) or given.get(family(method)) or given.get("") or [None]
        for method in methods
    }
    return Plan(
        rates={method: list(dict.fromkeys(each)) for method, each in rates.items()},
        seeds=list(dict.fromkeys(seeds)),
        all_rates=all_rates,
    )


def _rate(number: str, word: str) -> float:
    try:
        if 0 < float(number) < math.inf:
            return float(number)
    except ValueError:
        pass
    raise UsageError(f"--lr takes rates above 0, as in 2e-3 or int4=1e-3,2e-3; got {word!r}")
