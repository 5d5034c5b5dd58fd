"""Digests that change when a cached result would."""

import functools
import inspect
import os
import sys
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from thinwire.data.digest import Digester, Piece
from thinwire.diagnose.frames import Frame
from thinwire.errors import UsageError

_LONGEST_PATH = 4096


class Code(Digester):
    """Follows functions and the user's classes. Not the files they name, which they may write."""

    def __init__(self) -> None:
        super().__init__()
        self._followed: set[Any] = set()

    def parts(self, value: Any) -> Iterable[Any]:
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        if isinstance(value, types.MethodType):
            return value.__func__, value.__self__
        if isinstance(value, types.BuiltinMethodType):
            return value.__name__, value.__self__
        if isinstance(value, types.CodeType):
            return value.co_code, value.co_consts, value.co_names
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, type | types.FunctionType):
            if value in self._followed:
                return [value.__name__]
            self._followed.add(value)
            return _class_parts(value) if isinstance(value, type) else _function_parts(value)
        if callable(value) and inspect.getattr_static(value, "__wrapped__", None):
            return [value.__wrapped__]
        return [*super().parts(value), *filter(_is_the_users, type(value).__mro__)]


class Inputs(Code):
    """Adds the size and time of each file or folder that the value names."""

    def pieces(self, value: Any) -> Iterator[Piece]:
        if isinstance(value, types.FunctionType | type):
            yield Code().digest(value)
            return
        yield from super().pieces(value)
        if isinstance(value, str | os.PathLike):
            yield from _stamps(value)

    def parts_of_opaque(self, value: Any) -> Iterable[Any]:
        raise UsageError(
            f"cached_map cannot tell one {type(value).__name__} from another. For items and "
            "settings, give paths, plain values, or objects that can be pickled"
        )


def _function_parts(function: types.FunctionType) -> list[Any]:
    """Its code and settings, and the constants and helpers of its own module that it names."""
    cells = inspect.getclosurevars(function).nonlocals
    module = function.__globals__.get("__name__")
    used = {
        name: value
        for name in _names_in(function.__code__)
        if (value := function.__globals__.get(name)) is not None
        if name.isupper() or (_is_code(value) and getattr(value, "__module__", None) == module)
    }
    return [function.__code__, function.__defaults__, function.__kwdefaults__, cells, used]


def _class_parts(class_: type) -> list[Any]:
    members = {
        name: getattr(member, "__func__", member)
        for each in filter(_is_the_users, reversed(class_.__mro__))
        for name, member in vars(each).items()
        if name in ("__call__", "__init__") or not name.startswith(("__", "_abc_"))
    }
    return [class_.__name__, members]


def _is_code(value: Any) -> bool:
    return isinstance(value, type) or inspect.isroutine(value)


def _is_the_users(class_: type) -> bool:
    file = getattr(sys.modules.get(class_.__module__), "__file__", None)
    return class_.__module__ == "__main__" or bool(file and not Frame(file, 0, "").is_library)


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*inner)


def _stamps(name: str | os.PathLike[str]) -> Iterator[str]:
    """Text that happens to name a folder, such as "." or "train", is only text."""
    if not 0 < len(os.fspath(name)) < _LONGEST_PATH:
        return
    path, is_a_path = Path(name), not isinstance(name, str) or os.sep in name.strip(os.sep)
    if os.path.isfile(path):  # noqa: PTH113 - Path's own raises for a long name.
        yield f"{path.stat().st_size} {path.stat().st_mtime_ns}"
    elif is_a_path and os.path.isdir(path):  # noqa: PTH112
        for entry in sorted(path.iterdir()):
            if not entry.name.startswith(".") and entry.is_file():
                yield from (entry.name, *_stamps(entry))
