"""Digests of all the code and values that a function or an item can reach."""

import argparse
import collections
import copyreg
import functools
import hashlib
import os
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import torch

from thinwire.data.cache.bytecode import needs_of
from thinwire.data.cache.dependencies import BULK, Dependencies, Place, as_paths
from thinwire.data.cache.fingerprints import hashed
from thinwire.data.cache.libraries import library_at, release_of, source_digest
from thinwire.data.cache.result_files import FORMAT
from thinwire.data.cache.special_objects import file_behind, has_no_effect, parts_of
from thinwire.data.cache.variables import (
    Library,
    contents_of,
    is_the_users,
    module_of,
    variables_of,
)
from thinwire.errors import UsageError

_PLAIN = frozenset({type(None), type(...), bool, int, float, complex, str, bytes, range})
_CONTAINERS = (list, tuple, set, frozenset, dict, types.MappingProxyType)
_HOLDERS = (argparse.Namespace, types.SimpleNamespace, Mapping, collections.deque)
"""Libraries' classes whose contents are the user's."""
_BOOKKEEPING = {
    *("__dict__", "__weakref__", "__module__", "__slotnames__", "__firstlineno__", "_abc_impl"),
    *("__annotations__", "__annotate_func__", "__annotations_cache__", "__orig_bases__", "__doc__"),
    *("__parameters__", "__dataclass_params__", "__dataclass_fields__", "__match_args__"),
}


def version_of(function: Any, deps: Dependencies) -> str:
    context = (FORMAT, sys.version_info[:2], str(torch.get_default_dtype()))
    return _KeyDigester(deps).digest((repr(context), function), "function")


def keys_of(items: Sequence[Any], deps: Dependencies, name: str = "items") -> list[str]:
    """`deps` learns of the code in them, but their texts stay each item's own."""
    own = Dependencies(words=deps.words, packages=deps.packages, opaque=deps.opaque)
    own.functions = deps.functions
    of_class = functools.cache(lambda class_: _KeyDigester(deps).digest(class_, class_.__name__))
    keys = []
    for item in items:
        keys.append(_KeyDigester(own, of_class).digest(item, name))
        own.texts.clear()
        own.state_getters.clear()
    return keys


def names_in(value: Any) -> set[str]:
    """The texts in an item or in the settings that could be paths."""
    _KeyDigester(deps := Dependencies(), lambda _: "").digest(value, "items")
    return {name for texts, _ in deps.texts for name in as_paths(texts)} | deps.open_files


class _KeyDigester:
    """Unlike `digest`, it follows code, and tells apart all that a function could."""

    def __init__(self, deps: Dependencies, of_class: Callable[[type], str] | None = None) -> None:
        """`of_class` gives the digests of the user's classes, to save following them each time."""
        self._deps, self._of_class = deps, of_class
        self._known: dict[int, tuple[str, Any]] = {}
        self._depth = 0

    def digest(self, value: Any, name: str) -> str:
        try:
            return hashed(self._of(value, Place(variable=name)))
        except RecursionError:
            raise UsageError(
                f"{name} holds a value that is nested too deeply for cached_map to follow. Load "
                "that from a file inside the function"
            ) from None

    def _of(self, value: Any, place: Place) -> str:
        if type(value) in _PLAIN:
            if type(value) is str:
                self._deps.note_texts([value], place)
            return hex(value) if type(value) is int else repr(value)
        if id(value) not in self._known:
            # The depth stands for it in a cycle. It is kept so that its id is not used again.
            self._known[id(value)] = f"#{self._depth}", value
            self._depth += 1
            total = hashlib.sha256()
            for part in self._parts(value, place):
                data = part.encode(errors="surrogatepass")
                total.update(b"%d:%b" % (len(data), data))
            self._depth -= 1
            self._known[id(value)] = f"<{total.hexdigest()[:32]}>", value
        return self._known[id(value)][0]

    def _each(self, values: Iterable[Any], place: Place) -> list[str]:
        return [self._of(value, place) for value in values]

    def _parts(self, value: Any, place: Place) -> Iterable[str]:
        kind = type(value)
        if kind not in (list, tuple) and has_no_effect(value):
            return ["without effect"]
        if kind in _CONTAINERS:
            return self._container(value, place)
        if kind is Library:
            return self._library(value)
        if isinstance(value, types.ModuleType):
            return self._module(value, place)
        if kind is types.FunctionType:
            return self._function(value, place)
        if kind is types.CodeType:
            names = (value.co_names, value.co_varnames, value.co_freevars, value.co_argcount)
            steps = (value.co_code, value.co_exceptiontable, value.co_flags)
            return [repr((names, steps)), *self._each(value.co_consts, place)]
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, PurePath | os.DirEntry):
            self._deps.note_texts([value], place)
            return [kind.__name__, os.fspath(value)]
        if behind := file_behind(value):
            self._deps.open_files.add(behind[0])
            return [kind.__name__, repr(behind)]
        if (parts := parts_of(value)) is not None:
            if hasattr(kind, "cache_clear") and not library_at(_file_of(module_of(value))):
                self._deps.memoized.append(value)
            return [kind.__name__, *self._each(parts, place)]
        return self._object(value, place)

    def _container(self, value: Any, place: Place) -> Iterator[str]:
        yield type(value).__name__
        self._deps.note_container(value, place)
        is_mapping = isinstance(value, Mapping)
        is_set = isinstance(value, set | frozenset)
        members = value.values() if is_mapping else value
        if len(value) > BULK:
            place = place._replace(is_in_bulk=True)
            if _PLAIN.issuperset(map(type, value)) and _PLAIN.issuperset(map(type, members)):
                self._deps.note_texts(members, place)
                yield repr(sorted(map(repr, value)) if is_set else value)
                return
        if is_mapping:
            yield from self._each(value, place.inside_a_library())  # Keys name no file.
            for key, member in list(value.items()):
                yield self._of(member, place.member(key, value))
        else:
            yield from sorted(self._each(value, place)) if is_set else self._each(value, place)

    def _attributes(self, attributes: dict[str, Any], place: Place) -> Iterator[str]:
        for name, member in list(attributes.items()):
            yield from (str(name), self._of(member, place.member(name)))

    def _library(self, module: str) -> list[str]:
        package = module.partition(".")[0]
        self._deps.packages.add(package)
        return [module, *release_of(package)]

    def _module(self, module: types.ModuleType, place: Place) -> Iterable[str]:
        if not is_the_users(module.__name__):
            return self._library(module.__name__)
        members = {name: each for name, each in vars(module).items() if not name.startswith("__")}
        return [_if_compiled(module.__name__), *self._attributes(members, place)]

    def _function(self, function: types.FunctionType, place: Place) -> Iterator[str]:
        code, module = function.__code__, function.__globals__.get("__name__", "builtins")
        settings = [function.__defaults__, function.__kwdefaults__]
        if library_at(code.co_filename):
            yield from (*self._library(module), code.co_qualname, source_digest(code.co_filename))
            yield self._of(vars(function).get("__wrapped__"), place)
            # A decorator's options count, but the compiler's state does not.
            if "<locals>" in code.co_qualname and not module.startswith("torch._"):
                cells = [contents_of(cell) for cell in function.__closure__ or ()]
                yield from self._each([code, *cells, *settings], place.inside_a_library())
            return
        # A dataclass's own methods spell out all of its fields.
        if not (code.co_filename == "<string>" and code.co_name.startswith("__")):
            self._deps.words |= needs_of(code).words
        self._deps.functions[function] = None
        own = Place(variable=function.__name__)
        yield from self._each([code, *settings, vars(function)], own)
        for name, getter in variables_of(function):
            self._deps.state_getters.append(getter)
            yield from (name, self._of(getter(), Place(variable=name)))

    def _class(self, class_: type) -> Iterator[str]:
        yield class_.__qualname__
        if not is_the_users(module := module_of(class_)):
            yield from (*self._library(module), source_digest(_file_of(module)))
        elif self._of_class:
            yield self._of_class(class_)
        else:
            place, members = Place(variable=class_.__name__), vars(class_)
            self._deps.state_getters.append(lambda: members)
            yield _if_compiled(module)
            yield from self._each([type(class_), *class_.__bases__], place)
            kept = {name: member for name, member in members.items() if name not in _BOOKKEEPING}
            yield from self._attributes(kept, place)

    def _object(self, value: Any, place: Place) -> Iterator[str]:
        """What pickle would keep of it: that covers slots, dates, patterns and data frames."""
        yield self._of(type(value), place)
        for holder in (value, getattr(value, "__dict__", None)):
            self._deps.note_container(holder, place)
        if not (is_the_users(module_of(type(value))) or isinstance(value, _HOLDERS)):
            place = place.inside_a_library()
        try:
            reduce = copyreg.dispatch_table.get(type(value))
            recipe = reduce(value) if reduce else value.__reduce_ex__(4)
        except Exception:
            recipe = getattr(value, "__name__", None) if callable(value) else None
        if recipe is None:
            self._deps.opaque.append((type(value), place))
        elif isinstance(recipe, str):  # A compiled function, or a constant.
            yield from (recipe, self._of(sys.modules.get(module_of(value)), place))
        else:
            _, arguments, state, members, pairs = (*recipe, None, None, None)[:5]
            yield from self._each([arguments, list(members or ()), dict(pairs or ())], place)
            for layer in state if type(state) is tuple else [state]:
                yield from self._attributes(layer if type(layer) is dict else {"": layer}, place)


def _file_of(module: str) -> str:
    return getattr(sys.modules.get(module), "__file__", None) or ""


def _if_compiled(module: str) -> str:
    """The file stands for the code of an extension that the user has built."""
    return source_digest(file) if (file := _file_of(module)).endswith(".so") else ""
