"""A hash of what a value holds, which unlike pickle's bytes is the same in every process."""

import enum
import functools
import hashlib
import inspect
import os
import types
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thinwire.basics.tensors import bytes_of

_LONGEST_PATH = 4096


def digest(value: Any, *, with_files: bool = False) -> str:
    """`with_files` adds the size and time of each file or folder that the value names."""
    total = hashlib.sha256()
    for piece in _Reader(with_files).pieces(value):
        data = piece.encode(errors="surrogatepass") if isinstance(piece, str) else piece
        total.update(b"%d:" % len(data))
        total.update(data)
    return total.hexdigest()[:32]


class _Reader:
    def __init__(self, with_files: bool) -> None:
        self._with_files = with_files
        self._ancestors: set[int] = set()

    def pieces(self, value: Any) -> Iterator[str | bytes | memoryview]:
        if value is None or isinstance(value, int | float | complex | range | enum.Enum):
            yield repr(value)
        elif isinstance(value, bytes | bytearray):
            yield bytes(value)
        elif isinstance(value, str | PurePath):
            yield repr(str(value))
            if self._with_files:
                yield from _stamps(value)
        elif isinstance(value, Tensor):
            yield f"{value.dtype}{tuple(value.shape)}"
            yield bytes_of(value.detach().to_dense().resolve_conj().cpu().contiguous())
        elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            yield from (f"{value.dtype}{value.shape}", value.tobytes())
        elif id(value) not in self._ancestors:
            self._ancestors.add(id(value))
            yield f"{type(value).__name__}("
            for part in self._parts(value):
                yield from self.pieces(part)
            yield ")"
            self._ancestors.remove(id(value))

    def _parts(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return sorted(value.items(), key=lambda pair: digest(pair[0]))
        if isinstance(value, set | frozenset):
            return sorted(value, key=digest)
        if isinstance(value, list | tuple | np.ndarray):
            return value
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        if isinstance(value, types.MethodType):
            return value.__func__, value.__self__
        if isinstance(value, types.FunctionType):
            return _function_parts(value)
        if isinstance(value, types.CodeType):
            return value.co_code, value.co_consts, value.co_names
        if isinstance(value, type | types.ModuleType | types.BuiltinFunctionType):
            return [value.__name__]
        if isinstance(value, torch.nn.Module):
            return repr(value), value.state_dict(), type(value).forward
        if hasattr(value, "getbands"):  # A Pillow image, whose pixels are not in its attributes.
            return value.mode, value.size, value.tobytes()
        return _object_parts(value)


def _function_parts(function: types.FunctionType) -> list[Any]:
    """Its code and settings, and the constants and helpers of its own module that it names."""
    cells = inspect.getclosurevars(function).nonlocals
    used = {
        name: value
        for name in _names_in(function.__code__)
        if (value := function.__globals__.get(name)) is not None
        if name.isupper() or getattr(value, "__globals__", None) is function.__globals__
    }
    return [function.__code__, function.__defaults__, function.__kwdefaults__, cells, used]


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*inner)


def _object_parts(value: Any) -> Any:
    call = type(value).__call__ if callable(value) else None
    code = call if isinstance(call, types.FunctionType) else None
    try:
        # What pickle would keep of it: that covers slots, dates, patterns and data frames.
        recipe = value.__reduce_ex__(4)
    except Exception:
        return [code, getattr(value, "__dict__", None)]
    if isinstance(recipe, str):
        return [recipe]
    return [code, *recipe[1:3], *(list(items) for items in recipe[3:5] if items)]


def _stamps(name: str | PurePath) -> Iterator[str]:
    """Text that happens to name a folder, such as "." or "train", is only text."""
    if not 0 < len(str(name)) < _LONGEST_PATH:
        return
    path = Path(name)
    if os.path.isfile(path):  # noqa: PTH113 - Path's own raises for a long name.
        yield f"{path.stat().st_size} {path.stat().st_mtime_ns}"
    elif os.path.isdir(path) and (isinstance(name, PurePath) or os.sep in name.strip(os.sep)):  # noqa: PTH112
        for entry in sorted(path.iterdir()):
            if not entry.name.startswith(".") and entry.is_file():
                yield from (entry.name, *_stamps(entry))
