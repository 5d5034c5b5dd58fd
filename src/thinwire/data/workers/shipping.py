"""Get a dataset or function into a worker, or name the attribute that cannot go."""

import functools
import itertools
import pickle
import types
from collections import deque
from collections.abc import Iterator, Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any

from torch import Tensor

from thinwire.errors import UsageError

_MOST_OBJECTS = 20_000
_FIRST_ITEMS = 32
"""The search for GPU tensors looks only at the start of each container."""


class Parcel:
    """Pickles its content while a process is being spawned, but keeps the bytes to send later.

    Locks and shared values may be pickled only then. But Python writes to the new process without
    watching it, and would wait for ever on one that had died.
    """

    def __init__(self, content: Any, parts: Mapping[str, Any]) -> None:
        self._content, self._parts = content, parts
        self.data = b""
        self.lacked_shared_memory = False

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            self.data = self._pickled()
        except Exception as error:
            raise UsageError(
                f"{_first_unpicklable(self._parts)} cannot be pickled "
                f"({type(error).__name__}: {error}), so it cannot go to a spawned worker. Define "
                "functions and classes at the top of a module, and open files and connections "
                "inside the worker, on first use; or use no workers"
            ) from None
        return type(None), ()

    def _pickled(self) -> bytes:
        try:
            return bytes(ForkingPickler.dumps(self._content))
        except RuntimeError as error:
            if "No space left" not in str(error):
                raise
        self.lacked_shared_memory = True
        return pickle.dumps(self._content)


def refuse_gpu_tensors(parts: Mapping[str, Any]) -> None:
    queue = deque(parts.items())
    seen: set[int] = set()
    while queue and len(seen) < _MOST_OBJECTS:
        name, value = queue.popleft()
        if isinstance(value, Tensor):
            if value.is_cuda or not value.is_cpu:
                raise UsageError(
                    f"{name} is a tensor on {'CUDA' if value.is_cuda else value.device}, which a "
                    "worker process cannot use. Keep it on the CPU with `.cpu()` and move each "
                    "result to the GPU; or use no workers"
                )
        elif id(value) not in seen:
            seen.add(id(value))
            queue.extend(_members(name, value, _FIRST_ITEMS))


def _first_unpicklable(parts: Mapping[str, Any]) -> str:
    culprit, seen = " or ".join(parts), set()
    members: Iterator[tuple[str, Any]] = iter(parts.items())
    while found := next((m for m in members if id(m[1]) not in seen and _fails(m[1])), None):
        culprit, value = found
        seen.add(id(value))
        members = _members(culprit, value, None)
    return culprit


def _fails(value: Any) -> bool:
    try:
        ForkingPickler.dumps(value)
    except Exception:
        return True
    return False


def _members(name: str, value: Any, limit: int | None) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, item in itertools.islice(value.items(), limit):
            yield f"{name}[{key!r}]", item
    elif isinstance(value, list | tuple | set | frozenset | deque):
        for at, item in enumerate(itertools.islice(value, limit)):
            yield f"{name}[{at}]", item
    elif isinstance(value, functools.partial):
        yield from ((f"{name}.{a}", getattr(value, a)) for a in ("func", "args", "keywords"))
    elif isinstance(value, types.MethodType):
        yield f"{name}.__self__", value.__self__
    elif not isinstance(value, type | types.ModuleType | types.FunctionType):
        yield from ((f"{name}.{key}", item) for key, item in _attributes(value).items())


def _attributes(value: Any) -> dict[Any, Any]:
    """What pickle sees, since a class may leave an open handle out on purpose."""
    try:
        state = value.__getstate__()
    except Exception:
        state = getattr(value, "__dict__", None)
    layers = state if isinstance(state, tuple) else (state,)
    return {key: item for each in layers if isinstance(each, dict) for key, item in each.items()}
