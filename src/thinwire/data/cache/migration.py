"""Adopt the results that format 1 stored, where that is safe. Its own files are never changed.

Format 1 kept no record of inputs. A result is adopted if its key covered all that the function can
reach, and a few items, computed again, come out the same and read only what their keys covered.
"""

import functools
import inspect
import os
import sys
import types
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from thinwire.basics.progress_bar import progress_bar
from thinwire.data.cache import fingerprints
from thinwire.data.cache.bytecode import Use, needs_of
from thinwire.data.cache.computing import Job, MapWork, compute, store
from thinwire.data.cache.dependencies import BULK, LONGEST_PATH
from thinwire.data.cache.fingerprints import ABSENT, Fingerprints, Kind, stamp
from thinwire.data.cache.keys import names_in
from thinwire.data.cache.recorder import Recorder, existing
from thinwire.data.cache.records import Inputs, SharedInputs, read_inputs, record_path, result_path
from thinwire.data.cache.result_files import Unreadable, checksum_of, read_result
from thinwire.data.cache.special_objects import has_no_effect
from thinwire.data.cache.variables import is_the_users, module_of, only_adds
from thinwire.data.digest import Digester, Piece
from thinwire.diagnose.frames import Frame
from thinwire.terminal import say

_FORMAT = 1
_CHECKED_ITEMS = 8
_REACH_ANYTHING = {"globals", "eval", "exec", "__import__", "import_module"}
_CONSTANTS = (int, float, str, bytes, torch.dtype, types.NoneType)


class _Unsafe(Exception):
    """Says why, as the end of a sentence about the function."""


def adopt(work: MapWork, settings: Any, jobs: list[Job]) -> dict[str, str]:
    """The name of the result for each job that it has adopted, or computed as a check."""
    # An item whose record is outdated has changed since format 1, too.
    new = {job.key for job in jobs if not record_path(work.home, job.key).exists()}
    if not new:
        return {}
    try:
        old = _OldFolder(work, settings)
        paths = old.find(jobs)
    except Exception:  # Format 1 failed on such a value too, so it has stored nothing.
        return {}
    stored = [job for job in jobs if job.key in paths]
    # Once it has a successor, another one means a change that format 1 cannot see.
    mark = work.home / f"from-{old.home.name}"
    if new.isdisjoint(paths) or {*work.home.parent.glob(f"*/{mark.name}")} - {mark}:
        return {}
    # The same ones each time, so that a run cannot pass by being interrupted after it has failed.
    last = len(stored) - 1
    places = sorted({last * step // (_CHECKED_ITEMS - 1) for step in range(_CHECKED_ITEMS)})
    checked = [stored[at]._replace(seed=paths[stored[at].key].stem) for at in places]
    results: dict[str, str] = {}
    try:
        old.require_covered_code()
        mark.touch()
        results = compute(work, checked)
        for job in checked:
            if checksum_of(result_path(work.home, results[job.key])) != checksum_of(paths[job.key]):
                raise _Unsafe(f"gives another result for item {job.number}")
            old.require_covered_inputs(job)
    except _Unsafe as reason:
        say(f"{work.name} cannot reuse the results in {old.home}, since it {reason}")
        return results
    new -= results.keys()
    results |= old.copy([job for job in stored if job.key in new])
    say(f"{work.name} has taken over {len(results):,} results from {old.home}")
    return results


@dataclass
class _Coverage:
    """What went into a key of format 1."""

    code: set[Any] = field(default_factory=set)
    gaps: list[str] = field(default_factory=list)
    """Values of which only a name did."""
    paths: set[str] = field(default_factory=set)
    """Files by size and time, and paths by their absence."""
    folders: set[str] = field(default_factory=set)
    """By the files directly in them."""

    def holds(self, kind: str, name: str) -> bool:
        if not Kind(kind).is_of_a_path:
            return False
        if (real := os.path.realpath(name)) not in map(os.path.realpath, self.folders):
            return real in self.paths
        inside = (f"{name}/{each}" for each in fingerprints.names_in(name) if each[0] != ".")
        return kind == Kind.STATUS or self.paths.issuperset(map(os.path.realpath, inside))


class _OldFolder:
    def __init__(self, work: MapWork, settings: Any) -> None:
        self._work, self._covered = work, _Coverage()
        of_settings = _InputsKey(self._covered).digest(settings)
        version = _CodeKey(self._covered).digest([_FORMAT, work.function, of_settings])[:16]
        self.home = work.home.with_name(f"{work.name}-{version}")
        self._shared: Inputs = {}
        self._looks_at_paths = False

    def find(self, jobs: list[Job]) -> dict[str, Path]:
        """Without those of items that format 1 could not tell apart."""
        if not self.home.is_dir():
            return {}
        code, gaps = self._covered.code, self._covered.gaps
        paths = {job.key: self._path(job, _Coverage(code, gaps)) for job in jobs}
        uses = Counter(paths.values())
        return {key: path for key, path in paths.items() if uses[path] == 1 and checksum_of(path)}

    def require_covered_code(self) -> None:
        deps = self._work.deps
        gaps = [*self._covered.gaps, *sorted(deps.words & _REACH_ANYTHING)]
        for function in deps.functions:
            gaps += _gaps_in(function, self._covered.code)
        files, folders = existing(deps.names())
        # A few files are recorded with the checked items, unless those show them to be outputs.
        paths = folders | files if len(files) > BULK else folders
        gaps += sorted(each for each in paths if not self._covered.holds(Kind.TREE, each))
        if gaps:
            raise _Unsafe(f"uses `{gaps[0]}`, which may have changed since they were stored")

    def require_covered_inputs(self, job: Job) -> None:
        """Of a job that has just been computed."""
        self._path(job, own := _Coverage())
        above = {
            parent for path in own.paths | self._covered.paths for parent in Path(path).parents
        }
        for (kind, name), state in read_inputs(self._work.home, job.key).items():
            if self._covered.holds(kind, name):
                self._shared[kind, name] = state
            elif own.holds(kind, name):
                self._looks_at_paths = True
            elif kind == Kind.WORKING_FOLDER or (
                kind == Kind.STATUS
                and ((state == ABSENT and name.endswith(".py")) or Path(name).resolve() in above)
            ):  # Resolving a path looks at these, and so does importing a library.
                self._shared[kind, name] = state
            else:
                raise _Unsafe(f"reads {name or 'the environment'}, which may have changed")

    def copy(self, jobs: list[Job]) -> dict[str, str]:
        """Each gets a record of all that its old key covered."""
        work, results, today = self._work, {}, Fingerprints(os.environ)
        recorder = Recorder(work.home, work.deps, work.named_in_settings)
        recorder.shared = SharedInputs(work.home, self._shared)
        with progress_bar(work.name, len(jobs)) as advance:
            for job in jobs:
                advance(1)
                _, inputs = recorder.record(lambda: None, names := names_in(job.item))
                path = self._path(job, own := _Coverage())  # After that, in case a file changes.
                if not all(own.holds(*what) or self._covered.holds(*what) for what in inputs):
                    continue
                wanted = [(Kind.TREE, folder) for folder in own.folders]
                if self._looks_at_paths:
                    wanted += [(Kind.STATUS, each) for each in names if stamp(each) == ABSENT]
                inputs |= {what: today.take(*what) for what in wanted}
                try:
                    result = read_result(path, _FORMAT)
                except Unreadable:
                    continue
                results[job.key] = store(work.home, job.key, result, inputs, recorder.shared)
        return results

    def _path(self, job: Job, covered: _Coverage) -> Path:
        return result_path(self.home, _InputsKey(covered).digest(job.item))


def _gaps_in(function: types.FunctionType, followed: set[Any]) -> Iterator[str]:
    """The names of what one of the user's functions takes from beyond format 1's key."""
    code, module = function.__code__, function.__globals__.get("__name__", "")
    if code.co_qualname.startswith("__create_fn__") or module.startswith("namedtuple_"):
        return  # Python has written it, from the fields of a class.
    if function not in followed or vars(function).keys() - {"__wrapped__"}:
        yield function.__qualname__
    needs, covered = needs_of(code), _globals_of(function)
    yield from (each.module for each in needs.imports if each.level or is_the_users(each.module))
    for use in needs.uses:
        if use.is_global and use.name in function.__globals__ and use.name not in covered:
            value = function.__globals__[use.name]
            is_a_log = use.steps and only_adds(value, use.steps[0].key)
            if not (
                is_a_log or _is_a_librarys(value, use) or (value is None and use.name.isupper())
            ):
                yield use.name


def _is_a_librarys(value: Any, use: Use) -> bool:
    """True of its functions, classes and constants, but not of state such as `sys.argv`."""
    is_a_member = False
    for step in use.steps:
        if not isinstance(value, types.ModuleType) or is_the_users(value.__name__):
            break
        value, is_a_member = getattr(value, step.key, None), True
    if isinstance(value, types.ModuleType):
        return not is_the_users(value.__name__)
    if has_no_effect(value):
        return value is not sys.modules
    if is_a_member:
        return isinstance(value, _CONSTANTS) or hasattr(value, "__name__")
    home = sys.modules.get(module := module_of(value))
    return getattr(home, use.name, ...) is value and not is_the_users(module)


# The rest gives format 1's keys, so what it digests must never change.


class _CodeKey(Digester):
    def __init__(self, covered: _Coverage) -> None:
        super().__init__()
        self._covered, self._followed = covered, set[Any]()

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
            self._covered.code.add(value)
            return _class_parts(value) if isinstance(value, type) else _function_parts(value)
        if callable(value) and inspect.getattr_static(value, "__wrapped__", None):
            return [value.__wrapped__]
        if isinstance(value, types.ModuleType) and is_the_users(value.__name__):
            self._covered.gaps.append(value.__name__)
        return [*super().parts(value), *filter(_was_followed, type(value).__mro__)]

    def parts_of_opaque(self, value: Any) -> Iterable[Any]:
        if not has_no_effect(value):
            self._covered.gaps.append(type(value).__name__)
        return super().parts_of_opaque(value)


class _InputsKey(_CodeKey):
    def pieces(self, value: Any) -> Iterator[Piece]:
        if isinstance(value, types.FunctionType | type):
            yield _CodeKey(self._covered).digest(value)
            return
        yield from super().pieces(value)
        if isinstance(value, str | os.PathLike):
            yield from self._stamps(value)

    def _stamps(self, name: str | os.PathLike[str]) -> Iterator[str]:
        if not 0 < len(text := os.fspath(name)) < LONGEST_PATH or "\0" in text:
            return
        if (state := stamp(text := str(Path(text)))) == ABSENT or fingerprints.is_a_file(state):
            self._covered.paths.add(os.path.realpath(text))
            if state != ABSENT:
                yield " ".join(state.split()[:2])
        elif state == fingerprints.A_FOLDER and (
            not isinstance(name, str) or "/" in name.strip("/")
        ):
            self._covered.folders.add(text)
            for entry in sorted(Path(text).iterdir()):
                if not entry.name.startswith(".") and entry.is_file():
                    yield from (entry.name, *self._stamps(entry))


def _function_parts(function: types.FunctionType) -> list[Any]:
    cells, used = inspect.getclosurevars(function).nonlocals, _globals_of(function)
    return [function.__code__, function.__defaults__, function.__kwdefaults__, cells, used]


def _globals_of(function: types.FunctionType) -> dict[str, Any]:
    module = function.__globals__.get("__name__")
    return {
        name: value
        for name in _names_in_code(function.__code__)
        if (value := function.__globals__.get(name)) is not None
        if name.isupper() or (_is_code(value) and getattr(value, "__module__", None) == module)
    }


def _class_parts(class_: type) -> list[Any]:
    members = {
        name: getattr(member, "__func__", member)
        for each in filter(_was_followed, reversed(class_.__mro__))
        for name, member in vars(each).items()
        if name in ("__call__", "__init__") or not name.startswith(("__", "_abc_"))
    }
    return [class_.__name__, members]


def _is_code(value: Any) -> bool:
    return isinstance(value, type) or inspect.isroutine(value)


def _was_followed(class_: type) -> bool:
    file = getattr(sys.modules.get(class_.__module__), "__file__", None)
    return class_.__module__ == "__main__" or bool(file and not Frame(file, 0, "").is_library)


def _names_in_code(code: types.CodeType) -> set[str]:
    inner = (_names_in_code(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*inner)
