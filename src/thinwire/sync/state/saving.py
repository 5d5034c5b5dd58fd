"""The format of `Wire.state_dict()`: plain values and tensors, for one rank."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from thinwire.errors import UsageError, warn
from thinwire.sync.context import Context
from thinwire.sync.engine import Engine
from thinwire.sync.methods.spec import families
from thinwire.sync.params import Key, ParamState
from thinwire.sync.stats import Stats

FORMAT = 2

_COUNTERS = ("steps", "all_reduce_steps", "bytes_sent", "buffer_bytes", "dense_bytes")


def export_state(engine: Engine, stats: Stats) -> dict[str, Any]:
    members = engine.context.channel.members
    return {
        "format": FORMAT,
        "method": stats.spec,
        "rank": members.rank,
        "world_size": members.size,
        "counters": {name: getattr(stats, name) for name in _COUNTERS},
        "progress": engine.strategy.progress(),
        "tensors": _tensors(engine.context),
    }


def import_state(
    engine: Engine, stats: Stats, state: Mapping[str, Any], frozen: Collection[str]
) -> Stats:
    """Check everything, then load it. Return `stats` with the stored counters."""
    check_header(stats, state)
    context, strategy, progress = engine.context, engine.strategy, state.get("progress", {})
    if state["format"] == 1:
        progress = _from_format_1(progress)
    with strategy.expecting(progress, state["tensors"].keys()):
        if lacking := strategy.progress().keys() - progress.keys():
            raise UsageError(f"the state is incomplete: its progress lacks {min(lacking)!r}")
        stored = _checked(context, state["tensors"], frozen)
    rank, ranks = context.channel.members.place
    if stored and (state["rank"], state["world_size"]) != (rank, ranks):
        warn(
            f"rank {rank} of {ranks} is loading the state of rank "
            f"{state['rank']} of {state['world_size']}. Each rank holds its own unsent gradients, "
            "so for an exact resume save and load wire.state_dict() on every rank."
        )
    with torch.no_grad():
        for param in context.params:
            for key, tensor in param.saved().items():
                if (name := f"{key}/{param.name}") in stored:
                    tensor.copy_(stored[name])
                elif key == Key.SHARED:
                    tensor.copy_(param.tensor)
                elif key not in (Key.DIRECTIONS, Key.OWN):  # Directions are a guess, never zero.
                    tensor.zero_()
    strategy.resume(progress)
    return dataclasses.replace(stats, **{name: state["counters"][name] for name in _COUNTERS})


def require_seat(state: Mapping[str, Any], own: str | None) -> None:
    if own and isinstance(state, Mapping) and "format" in state and state.get("seat") != own:
        raise UsageError(
            f"the state is from {state.get('seat', 'a model that was not sharded')}, but this rank "
            f"is {own}. Save and load wire.state_dict() on every rank. On another mesh, go on "
            "without it"
        )


def remove_loss_scale(params: Iterable[ParamState], scale: float) -> None:
    """Format 1 holds scaled gradients if its script had a scaler that it did not pass."""
    for param in params:
        for key in param.state.keys() & {Key.RESIDUAL, Key.VELOCITY, Key.MOMENTUM, Key.BACKLOG}:
            param.state[key].div_(scale)


def _from_format_1(progress: Mapping[str, Any]) -> Mapping[str, Any]:
    """Ranks that trained apart kept no account of edits to their weights."""
    if isinstance(progress.get("inner"), Mapping):
        return {**progress, "inner": _from_format_1(progress["inner"])}
    return {**progress, "edited": [], "flags": [False, False]}


def _checked(
    context: Context, given: Mapping[str, Any], frozen: Collection[str]
) -> dict[str, Tensor]:
    ours = _tensors(context)
    stored = {key: value for key, value in given.items() if key.partition("/")[2] not in frozen}
    for key, tensor in list(stored.items()):
        if key.startswith(Key.RELAY) and (key not in ours or tensor.shape != ours[key].shape):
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
    absent = [key for key in ours if key not in stored and not key.startswith(Key.RELAY)]
    if lacking := [key for key in absent if not names or key.partition("/")[2] in names]:
        raise UsageError(f"the state is incomplete: it lacks {lacking[0]!r}")
    return stored


def check_header(stats: Stats, state: Mapping[str, Any]) -> None:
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


def _tensors(context: Context) -> dict[str, Tensor]:
    return {
        f"{key}/{param.name}": value
        for param in context.params
        for key, value in param.saved().items()
    }
