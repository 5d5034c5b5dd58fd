"""Tell from a few samples whether all ranks hold one dataset, or each a shard of its own."""

import itertools
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from thinwire.data.bad_samples.structure import leaves
from thinwire.data.digest import digest
from thinwire.data.workers.pool import Pool

Signature = dict[str, Any]
"""Something short for each field of a sample. It is empty if the sample cannot be loaded."""

_PROBES, _MOST_FIELDS = 16, 32
_ROUNDING = 1e-5
"""Other processors compute the same transform to within this."""


@dataclass(frozen=True)
class Probe:
    index: int


class Comparison(NamedTuple):
    some_differ: bool
    some_agree: bool


def compare(pool: Pool, size: int, gather: Callable[[Callable[[], Any]], list[Any]]) -> Comparison:
    """Every rank calls it, with a `size` that all their datasets have or exceed."""
    indices = sorted({(size - 1) * at // (_PROBES - 1) for at in range(_PROBES if size else 0)})

    def load() -> list[Signature]:
        # Twice in one worker, a generator that the dataset owns gives other numbers.
        workers = itertools.cycle(range(pool.size or 1))
        return list(map(pool.result, [pool.submit(Probe(i), next(workers)) for i in indices]))

    everyone = gather(load)
    differing = [_differing(each) for each in zip(*everyone, strict=True)]
    if any(differing):
        repeats = (zip(a, b, strict=True) for a, b in zip(everyone, gather(load), strict=True))
        unsteady = {name for pairs in repeats for pair in pairs for name in _differing(pair)}
        differing = [names - unsteady for names in differing]
    return Comparison(any(differing), not all(differing))


def signature_of(sample: Any, file: str | None) -> Signature:
    fields = [("file", file)] if file else []
    fields += itertools.islice(leaves(sample), _MOST_FIELDS)
    return {name: _summary(leaf) for name, leaf in fields}


def _summary(leaf: Any) -> Any:
    if isinstance(leaf, str | os.PathLike) and os.path.isfile(leaf):  # noqa: PTH113 - Path's raises.
        leaf = Path(leaf).name  # Machines keep the same files in different folders.
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f":
        leaf = torch.from_numpy(leaf.astype(np.float64))
    if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.numel() > 1:
        values = leaf.detach().to_dense().cpu().double().flatten().nan_to_num(0, 0, 0)
        weights = torch.arange(1, len(values) + 1).double().square().cos()
        return [float(values @ weights), float(values.norm())]
    return digest(leaf)[:12]


def _differing(signatures: tuple[Signature, ...]) -> set[str]:
    first, *others = [each for each in signatures if each] or [{}]
    return {
        name
        for other in others
        for name in first.keys() & other.keys()
        if not _is_close(first[name], other[name])
    }


def _is_close(one: Any, other: Any) -> bool:
    if isinstance(one, list) and isinstance(other, list):
        margin = _ROUNDING * one[1]
        return all(math.isclose(a, b, abs_tol=margin) for a, b in zip(one, other, strict=True))
    return bool(one == other)
