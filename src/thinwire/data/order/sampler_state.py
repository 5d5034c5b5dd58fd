"""What a sampler carries from one epoch to the next, so that a resume need not replay them.

That is its random-number generators, and whichever of its plain attributes have changed. Snapshots
are pickles, which are quick to make and compare. They never leave this process.
"""

import collections
import contextlib
import hashlib
import inspect
import pickle
import random
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

STOCK = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
    data.BatchSampler,
    list,
    tuple,
    range,
)

_GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
_SCALARS = {type(None), bool, int, float, str, bytes}
_CONTAINERS = (list, tuple, set, frozenset, collections.deque, dict)
_LARGEST_BYTES = 32 * 2**20
_DEEPEST, _MOST_PARTS = 4, 64


class _Copy(NamedTuple):
    kind: str
    """A "value" or a "generator" can be put back. Of any "other", only a change can be seen."""
    content: bytes


Snapshot = dict[str, _Copy]
"""By the path that leads to each attribute."""


class _Slot(NamedTuple):
    owner: Any
    name: str
    value: Any


class SamplerState:
    def __init__(self, sampler: Any, dataset: Any) -> None:
        self._sampler, self._dataset = sampler, dataset
        self._first: Snapshot = {}
        self._first = self.take()
        self._moving: set[str] = set()
        """What iterating changes. The rest is the script's to change, and is never undone."""

    def take(self) -> Snapshot:
        copies = ((path, _copy_of(slot)) for path, slot in self._slots().items())
        return {path: self._first[path] if self._first.get(path) == c else c for path, c in copies}

    def learn(self, before: Snapshot) -> Snapshot:
        """Call it when only the sampler itself has run since `before`."""
        now = self.take()
        self._moving |= {path for path in now if now[path] != before.get(path)}
        return now

    def undo(self, snapshot: Snapshot) -> None:
        for path, slot in self._slots().items():
            if path in self._moving and path not in snapshot and slot.owner is not None:
                delattr(slot.owner, slot.name)
            elif path in self._moving and path in snapshot and snapshot[path].kind != "other":
                _put(slot, snapshot[path].kind, pickle.loads(snapshot[path].content))

    def to_data(self, snapshot: Snapshot) -> dict[str, list[Any]] | None:
        """None if the sampler keeps something that cannot be saved."""
        kept = {}
        for path, copy in snapshot.items():
            first = self._first.get(path)
            if copy.kind == "generator" and (not first or first.kind != "generator"):
                return None
            if copy.kind == "other" and (copy != first or not copy.content):
                return None
            if copy.kind == "generator" or copy != first:
                kept[path] = [copy.kind, pickle.loads(copy.content)]
        return kept

    def load(self, kept: Mapping[str, list[Any]]) -> None:
        self.undo(self._first)
        slots = self._slots()
        for path, (kind, content) in kept.items():
            parent, _, name = path.rpartition(".")
            if path in slots or parent in slots:
                slot = slots.get(path) or _Slot(slots[parent].value, name, None)
                _put(slot, kind, pickle.loads(pickle.dumps(content)))

    def _slots(self) -> dict[str, _Slot]:
        return dict(self._walk("sampler", _Slot(None, "", self._sampler), _DEEPEST))

    def _walk(self, path: str, slot: _Slot, depth: int) -> Iterator[tuple[str, _Slot]]:
        value = slot.value
        if value is self._dataset or isinstance(value, data.Dataset | ModuleType | type):
            return
        yield path, slot
        if not depth or isinstance(value, (*_GENERATORS, torch.Tensor)) or inspect.isroutine(value):
            return
        if isinstance(value, list | tuple | dict) and len(value) <= _MOST_PARTS:
            parts = value.values() if isinstance(value, dict) else value
            for at, part in enumerate(() if _is_plain(value) else parts):
                yield from self._walk(f"{path}[{at}]", _Slot(None, "", part), depth - 1)
        for name, inner in list(getattr(value, "__dict__", {}).items()):
            is_ours = name == "epoch" and hasattr(value, "set_epoch")  # The loader sets it.
            if name in ("generator", "sampler") if type(value) in STOCK else not is_ours:
                yield from self._walk(f"{path}.{name}", _Slot(value, name, inner), depth - 1)
        for name, generator in _generators_beside(value):
            yield f"{path}:{name}", _Slot(None, "", generator)


def _generators_beside(sampler: Any) -> Iterator[tuple[str, Any]]:
    """Those of its class, and those that its `__iter__` finds in its module or its closure."""
    method = getattr(type(sampler), "__iter__", None)
    if inspect.isfunction(method) and type(sampler) not in STOCK:
        with contextlib.suppress(ValueError):  # A variable of the closure may have no value yet.
            used = inspect.getclosurevars(method)
            named = {**vars(type(sampler)), **used.globals, **used.nonlocals}
            yield from ((name, v) for name, v in named.items() if isinstance(v, _GENERATORS))


def _copy_of(slot: _Slot) -> _Copy:
    value = slot.value
    if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
        return _Copy("generator", pickle.dumps(_state_of(value)))
    if isinstance(value, Iterator) and not hasattr(value, "__dict__"):
        return _Copy("other", b"")  # Where it stands cannot even be seen.
    if type(value) is list and value and all(isinstance(each, np.integer) for each in value):
        value = list(map(int, value))
    if _is_plain(value):
        content = pickle.dumps(value)
        if slot.owner is not None and len(content) <= _LARGEST_BYTES:
            return _Copy("value", content)
        return _Copy("other", hashlib.sha256(content).digest())
    parts = value if isinstance(value, _CONTAINERS) else [value]
    return _Copy("other", b"%d" % hash(tuple(map(id, parts))))


def _is_plain(value: Any, depth: int = _DEEPEST) -> bool:
    if type(value) in _SCALARS or type(value) is torch.Tensor:
        return True
    if isinstance(value, np.ndarray | np.generic):
        return not value.dtype.hasobject and not value.dtype.names
    if not depth or type(value) not in (*_CONTAINERS, collections.Counter, collections.defaultdict):
        return False
    if getattr(value, "default_factory", None) not in (None, list, set, dict, int, float):
        return False
    parts = [*value, *value.values()] if isinstance(value, dict) else value
    return _SCALARS.issuperset(map(type, parts)) or all(
        not isinstance(part, np.generic) and _is_plain(part, depth - 1) for part in parts
    )


def _state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes().hex()
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return _without_arrays(generator.get_state(legacy=False))
    return _without_arrays(generator.bit_generator.state)


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def _put(slot: _Slot, kind: str, content: Any) -> None:
    """In place where that is possible, since a pass under way may hold the object."""
    value = slot.value
    if kind == "generator":
        _set_state(value, content)
    elif type(value) is type(content) is list:
        value[:] = content
    elif type(value) is type(content) is np.ndarray and _is_alike(value, content):
        value[...] = content
    elif slot.owner is not None:
        vars(slot.owner)[slot.name] = content


def _is_alike(one: Any, other: Any) -> bool:
    return bool(one.flags.writeable and (one.shape, one.dtype) == (other.shape, other.dtype))


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
