"""The format of `Wire.state_dict()`: plain values and float32 tensors, for one rank."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from thinwire.errors import UsageError, warn
from thinwire.sync.exchange import Site
from thinwire.sync.spec import families
from thinwire.sync.stats import Stats

FORMAT = 1

_COUNTERS = ("steps", "all_reduce_steps", "bytes_sent", "buffer_bytes", "dense_bytes")


def export_state(site: Site, stats: Stats) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "method": stats.spec,
        "rank": site.channel.rank,
        "world_size": site.channel.size,
        "counters": {name: getattr(stats, name) for name in _COUNTERS},
        "tensors": _tensors(site),
    }


def import_state(
    site: Site, stats: Stats, state: Mapping[str, Any], frozen: Collection[str]
) -> Stats:
    """Check everything, then load it. Return `stats` with the stored counters."""
    _check_header(site, stats, state)
    ours = _tensors(site)
    stored = {k: v for k, v in state["tensors"].items() if k.partition("/")[2] not in frozen}
    for key, tensor in stored.items():
        if key not in ours:
            raise UsageError(f"the state has {key!r}, which this model and method do not")
        if not isinstance(tensor, Tensor) or tensor.shape != ours[key].shape:
            found = tuple(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
            raise UsageError(f"{key!r} is {found} in the state, but {tuple(ours[key].shape)} here")
        if not tensor.isfinite().all():
            raise UsageError(f"{key!r} is not finite in the state, so that state is damaged")
    # A parameter that was frozen then has no state at all, and starts from none.
    names = {key.partition("/")[2] for key in stored}
    absent = [key for key in ours if key not in stored]
    if lacking := [key for key in absent if not names or key.partition("/")[2] in names]:
        raise UsageError(f"the state is incomplete: it lacks {lacking[0]!r}")
    if ours and (state["rank"], state["world_size"]) != (site.channel.rank, site.channel.size):
        warn(
            f"rank {site.channel.rank} of {site.channel.size} is loading the state of rank "
            f"{state['rank']} of {state['world_size']}. Each rank holds its own unsent gradients, "
            "so for an exact resume save and load wire.state_dict() on every rank."
        )
    with torch.no_grad():
        for key, tensor in stored.items():
            ours[key].copy_(tensor)
        for key in absent:
            if not key.startswith("q/"):  # PowerSGD's directions are a guess, and never zero.
                ours[key].zero_()
    return dataclasses.replace(stats, **{name: state["counters"][name] for name in _COUNTERS})


def reshard_state(
    site: Site, stats: Stats, states: Iterator[Mapping[str, Any]], ranks: int
) -> dict[str, Any]:
    """This rank's state, from those of an earlier job of `ranks` ranks.

    A step applies the mean over ranks, so the mean is what is still owed, and every rank takes it.
    """
    first = next(states)
    _check_header(site, stats, first)
    if first["world_size"] != ranks:
        raise UsageError("a wire on a subgroup of the ranks resumes only with the same ranks")
    owed = {key: t.double() for key, t in first["tensors"].items() if not key.startswith("q/")}
    for state in states:
        for key, total in owed.items():
            total += state["tensors"][key]
    tensors = first["tensors"] | {key: (total / ranks).float() for key, total in owed.items()}
    return {**first, "rank": site.channel.rank, "world_size": site.channel.size, "tensors": tensors}


def _check_header(site: Site, stats: Stats, state: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping) or "format" not in state:
        raise UsageError("this is not the result of wire.state_dict()")
    if state["format"] != FORMAT:
        raise UsageError(
            f"the state has format {state['format']!r}, and this thinwire reads format {FORMAT}; "
            "upgrade thinwire"
        )
    missing = [key for key in export_state(site, stats) if key not in state]
    missing = missing or [k for k in ("counters", "tensors") if not isinstance(state[k], Mapping)]
    missing = missing or [n for n in _COUNTERS if not isinstance(state["counters"].get(n), int)]
    if missing:
        raise UsageError(f"the state is incomplete: it lacks {', '.join(missing)}")
    if families(str(state["method"])) != families(stats.spec):
        raise UsageError(f"the state is from {state['method']!r}, but this is {stats.spec!r}")


def _tensors(site: Site) -> dict[str, Tensor]:
    return {f"{key}/{slot.name}": value for slot in site.slots for key, value in slot.state.items()}
