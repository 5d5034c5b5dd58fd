"""Find the values that a function's names stand for."""

import contextlib
import functools
import importlib.util
import inspect
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from thinwire.data.cache.bytecode import Import, Step, Use, needs_of
from thinwire.data.cache.libraries import library_at

_UNSET = "<unset>"
_ONLY_ADDS = ("append", "add", "extend")


class Library(str):
    """The name of a module that a function imports. It is not imported for that, which is slow."""

    __slots__ = ()


def module_of(value: Any) -> str:
    """Some compiled classes and functions do not say."""
    name = getattr(value, "__module__", None)
    return name if isinstance(name, str) else "builtins"


def is_the_users(module: str) -> bool:
    """A package without a file is built in, or else a notebook's or one made by hand."""
    package = module.partition(".")[0]
    if package in ("__main__", ""):
        return True
    facts = getattr(sys.modules.get(package), "__dict__", {})
    places = [facts.get("__file__"), *facts.get("__path__", ())]
    if package not in sys.modules and (spec := importlib.util.find_spec(package)):
        places = [spec.has_location and spec.origin, *(spec.submodule_search_locations or ())]
    if any(places):
        return not all(library_at(place) for place in places if place)
    return package not in sys.stdlib_module_names


def variables_of(function: types.FunctionType) -> Iterator[tuple[str, Callable[[], Any]]]:
    """Each variable from outside that it reads, and a way to get the part of it that is used."""
    needs = needs_of(function.__code__)
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    uses = list(dict.fromkeys(needs.uses))
    if any(map(_reaches_every_global, uses)):
        uses += [Use(name, True, ()) for name in function.__globals__ if not name.startswith("_")]
    for name, is_global, steps in uses:
        if is_global:
            yield name, functools.partial(_in_namespace, function.__globals__, name, steps)
        elif name in cells:
            yield name, functools.partial(_in_cell, cells[name], steps)
    for each in needs.imports:
        module = _imported(each, function.__globals__.get("__package__"))
        is_selective = isinstance(module, types.ModuleType) and "getattr" not in needs.words
        names = sorted(needs.words & vars(module).keys()) if is_selective else []
        if not names:
            yield each.module, functools.partial(_followed, module, ())
        for name in names:
            yield name, functools.partial(_followed, module, (Step(name, is_attribute=True),))


def _reaches_every_global(use: Use) -> bool:
    is_own_module = use.name == "sys" and use.steps == (Step("modules", is_attribute=True),)
    return use.is_global and (use.name in ("globals", "eval", "exec") or is_own_module)


def _in_namespace(namespace: dict[str, Any], name: str, steps: tuple[Step, ...]) -> Any:
    return _followed(namespace.get(name, _UNSET), steps)


def _in_cell(cell: types.CellType, steps: tuple[Step, ...]) -> Any:
    return _followed(contents_of(cell), steps)


def contents_of(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNSET


def only_adds(value: Any, method: str) -> bool:
    return type(value) in (list, set, deque) and method in _ONLY_ADDS


def _followed(value: Any, steps: tuple[Step, ...]) -> Any:
    """It stops at a method or a property, which may use all of its object."""
    for key, is_attribute in steps:
        if not is_attribute:
            if type(value) is not dict or key not in value:
                break
            value = value[key]
        elif isinstance(value, types.ModuleType):
            try:
                value = getattr(value, key)
            except Exception:  # A lazy module may fail to load, on a branch that is never taken.
                break
        elif only_adds(value, key):
            return _UNSET
        else:
            member = inspect.getattr_static(value, key, _UNSET)
            if member is _UNSET:  # Configuration classes answer in `__getattr__`.
                with contextlib.suppress(Exception):
                    member = _UNSET if callable(found := getattr(value, key)) else found
            if member is _UNSET or hasattr(type(member), "__get__"):
                break
            value = member
    return value


def _imported(order: Import, package: str | None) -> Any:
    """The user's own modules are imported, since their values may come from anywhere."""
    try:
        name = importlib.util.resolve_name("." * order.level + order.module, package)
        if not is_the_users(name):
            return Library(name)
        __import__(name, fromlist=order.members)
    except Exception as error:  # The function will meet it too, if it gets that far.
        return type(error).__name__
    return sys.modules[name]
