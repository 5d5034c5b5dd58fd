"""The format of `Wire.state_dict()`: plain values and tensors, for one rank."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from thinwire.errors import UsageError, warn
from thinwire.sync.exchange import Exchange, Site
from thinwire.sync.slots import LOCAL, RELAY, SHARED
from thinwire.sync.spec import families
from thinwire.sync.stats import Stats

FORMAT = 2

_COUNTERS = ("steps", "all_reduce_steps", "bytes_sent", "buffer_bytes", "dense_bytes")
COMMON = ("q/", f"{SHARED}/", "outer/")
"""State that is the same on every rank: PowerSGD's directions, and an outer optimizer's."""


def export_state(exchange: Exchange, stats: Stats) -> dict[str, Any]:
    group = exchange.site.channel.group
    return {
        "format": FORMAT,
        "method": stats.spec,
        "rank": group.rank(),
        "world_size": group.size(),
        "counters": {name: getattr(stats, name) for name in _COUNTERS},
        "progress": exchange.progress(),
        "tensors": _tensors(exchange.site),
    }


def import_state(
    exchange: Exchange, stats: Stats, state: Mapping[str, Any], frozen: Collection[str]
) -> Stats:
    """Check everything, then load it. Return `stats` with the stored counters."""
    _check_header(stats, state)
    site, progress = exchange.site, state.get("progress", {})
    if state["format"] == 1:
        progress = _from_format_1(progress)
    with exchange.expecting(progress, state["tensors"].keys()):
        if lacking := exchange.progress().keys() - progress.keys():
            raise UsageError(f"the state is incomplete: its progress lacks {min(lacking)!r}")
        stored = _checked(site, state["tensors"], frozen)
    place = site.channel.group.rank(), site.channel.group.size()
    if stored and (state["rank"], state["world_size"]) != place:
        warn(
            f"rank {place[0]} of {place[1]} is loading the state of rank "
            f"{state['rank']} of {state['world_size']}. Each rank holds its own unsent gradients, "
            "so for an exact resume save and load wire.state_dict() on every rank."
        )
    with torch.no_grad():
        for slot in site.slots:
            for kind, tensor in slot.saved().items():
                if (key := f"{kind}/{slot.name}") in stored:
                    tensor.copy_(stored[key])
                elif kind == SHARED:
                    tensor.copy_(slot.param)
                elif kind not in ("q", LOCAL):  # PowerSGD's directions are a guess, and never zero.
                    tensor.zero_()
    exchange.resume(progress)
    return dataclasses.replace(stats, **{name: state["counters"][name] for name in _COUNTERS})


def reshard_state(
    site: Site, stats: Stats, states: Iterator[Mapping[str, Any]], ranks: int
) -> dict[str, Any]:
    """This rank's state, from those of an earlier job of `ranks` ranks.

    A step applies the mean over ranks, so the mean is what is still owed, and every rank takes it.
    """
    first = next(states)
    _check_header(stats, first)
    if first["world_size"] != ranks:
        raise UsageError("a wire on a subgroup of the ranks resumes only with the same ranks")
    common = {key: tensor for key, tensor in first["tensors"].items() if key.startswith(COMMON)}
    relays: dict[str, Tensor] = {}
    owed: dict[str, Tensor] = {}
    present = 0
    for state in itertools.chain([first], states):
        present += 1
        for key, tensor in state["tensors"].items():
            if key.startswith(RELAY):
                relays[key] = tensor
            elif key not in common:
                owed[key] = (
                    owed[key].add_(tensor) if key in owed else tensor.to(torch.float64, copy=True)
                )
    # A lost rank's residual is gone, but its weights were not zero.
    means = {k: (t / (present if k.startswith(LOCAL) else ranks)).float() for k, t in owed.items()}
    _fold_into_weights(site, relays, means)
    group = site.channel.group
    return {**first, "rank": group.rank(), "world_size": group.size(), "tensors": common | means}


def stand_in(state: Mapping[str, Any], rank: int) -> dict[str, Any]:
    """From another rank's state: one for a rank whose own is lost, with nothing unsent."""
    given, tensors = state["tensors"], {}
    for key, tensor in given.items():
        if key.startswith(LOCAL):
            tensors[key] = given[key.replace(LOCAL, SHARED, 1)]
        elif not key.startswith(RELAY):
            tensors[key] = tensor if key.startswith(COMMON) else torch.zeros_like(tensor)
    return {**state, "rank": rank, "tensors": tensors}


def remove_loss_scale(site: Site, scale: float) -> None:
    """Format 1 holds scaled gradients if its script had a scaler that it did not pass."""
    for slot in site.slots:
        for key in slot.state.keys() & {"residual", "velocity", "momentum", "backlog"}:
            slot.state[key].div_(scale)


def _from_format_1(progress: Mapping[str, Any]) -> Mapping[str, Any]:
    """Ranks that trained apart kept no account of edits to their weights."""
    if isinstance(progress.get("inner"), Mapping):
        return {**progress, "inner": _from_format_1(progress["inner"])}
    return {**progress, "edited": [], "flags": [False, False]}


def _fold_into_weights(site: Site, relays: Mapping[str, Tensor], means: dict[str, Tensor]) -> None:
    """Slices will have other owners, so what the old ones had not passed on goes to all ranks."""
    slots = {slot.name: slot for slot in site.slots}
    for key, relay in relays.items():
        start, _, name = key.removeprefix(RELAY).partition("/")
        own = means.get(f"{LOCAL}/{name}")
        if name in slots and own is not None and own.shape == slots[name].param.shape:
            flat = slots[name].flatten(own)
            flat[int(start) :][: len(relay)] += relay
            means[f"{LOCAL}/{name}"] = slots[name].shaped(flat)


def _checked(site: Site, given: Mapping[str, Any], frozen: Collection[str]) -> dict[str, Tensor]:
    ours = _tensors(site)
    stored = {key: value for key, value in given.items() if key.partition("/")[2] not in frozen}
    for key, tensor in list(stored.items()):
        if key.startswith(RELAY) and (key not in ours or tensor.shape != ours[key].shape):
            del stored[key]  # The ranks are spread over machines in another way now.
        elif key not in ours:
            raise UsageError(f"the state has {key!r}, which this model and method do not")
        elif not isinstance(tensor, Tensor) or tensor.shape != ours[key].shape:
            found = tuple(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
            raise UsageError(f"{key!r} is {found} in the state, but {tuple(ours[key].shape)} here")
        elif not tensor.isfinite().all():
            raise UsageError(f"{key!r} is not finite in the state, so that state is damaged")
    # A parameter that was frozen then has no state at all, and starts from none.
    names = {key.partition("/")[2] for key in stored}
    absent = [key for key in ours if key not in stored and not key.startswith(RELAY)]
    if lacking := [key for key in absent if not names or key.partition("/")[2] in names]:
        raise UsageError(f"the state is incomplete: it lacks {lacking[0]!r}")
    return stored


def _check_header(stats: Stats, state: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping) or "format" not in state:
        raise UsageError("this is not the result of wire.state_dict()")
    if state["format"] not in range(1, FORMAT + 1):
        raise UsageError(
            f"the state has format {state['format']!r}, and this thinwire reads up to format "
            f"{FORMAT}; upgrade thinwire"
        )
    missing = [key for key in ("method", "rank", "world_size") if key not in state]
    missing += [key for key in ("counters", "tensors") if not isinstance(state.get(key), Mapping)]
    missing += ["progress"] * (not isinstance(state.get("progress", {}), Mapping))
    missing = missing or [n for n in _COUNTERS if not isinstance(state["counters"].get(n), int)]
    if missing:
        raise UsageError(f"the state is incomplete: it lacks {', '.join(missing)}")
    if families(str(state["method"])) != families(stats.spec):
        raise UsageError(f"the state is from {state['method']!r}, but this is {stats.spec!r}")


def _tensors(site: Site) -> dict[str, Tensor]:
    return {
        f"{key}/{slot.name}": value for slot in site.slots for key, value in slot.saved().items()
    }
