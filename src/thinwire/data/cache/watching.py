"""Report what running code takes from outside: files, folders and environment variables.

Ranks import this before torch, so it must not import that.
"""

import functools
import importlib.util
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

from thinwire.data.cache.fingerprints import ABSENT, Kind, differs_by_launch, stamp
from thinwire.data.cache.libraries import STANDARD, THINWIRE, library_at

Listener = Callable[[Kind, str], None]

_NOT_DATA = re.compile(r"/(proc|sys|dev(?!/shm/))(/|$)|(.*/)?(__pycache__|\.git)/|.*\.nb[ic]$")
_CHANGED_ARGUMENTS = {"os.mkdir": 1, "os.remove": 1, "os.rmdir": 1, "os.rename": 2}
_COMMAND_ARGUMENT = {"subprocess.Popen": 1, "os.posix_spawn": 1, "os.system": 0}
_EVENTS = {"open", "import", "os.listdir", "os.scandir", "sqlite3.connect"}
_EVENTS.update(_CHANGED_ARGUMENTS, _COMMAND_ARGUMENT)

_listeners: list[tuple[Listener, str]] = []
_this_thread = threading.local()


@contextmanager
def watching(listener: Listener) -> Iterator[None]:
    """`listener` hears of each access just before it happens, in any thread.

    A relative path is one from the folder that is the current one at the start.
    """
    entry = (listener, str(Path.cwd()))
    _add_audit_hook()
    with ExitStack() as stack:
        if not _listeners:
            _wrap_what_is_not_audited(stack)
        _listeners.append(entry)
        stack.callback(_listeners.remove, entry)
        yield


@contextmanager
def unwatched() -> Iterator[None]:
    _this_thread.is_busy = True
    try:
        yield
    finally:
        _this_thread.is_busy = False


def note_opened(path: Any, flags: int) -> None:
    """On behalf of compiled code. `flags` are those of `os.open`."""
    _handle("open", (path, None, flags))


@functools.cache  # It cannot be removed.
def _add_audit_hook() -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if _listeners and event in _EVENTS:
            _handle(event, arguments)

    sys.addaudithook(hook)


def _wrap_what_is_not_audited(stack: ExitStack) -> None:
    def wrap(owner: Any, name: str) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*arguments: Any, **options: Any) -> Any:
            if not _is_being_compiled() and options.get("dir_fd") is None:
                _handle(name, arguments)
            return original(*arguments, **options)

        setattr(owner, name, wrapper)
        stack.callback(setattr, owner, name, original)
        for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if original in able:  # shutil looks functions up in these.
                able.add(wrapper)
                stack.callback(able.discard, wrapper)

    for name in ("stat", "lstat", "access", "readlink", "getcwd"):
        wrap(os, name)
    for name in ("__getitem__", "__iter__"):
        wrap(type(os.environ), name)


def _is_being_compiled() -> bool:
    """torch.compile would break its graph at `_handle`."""
    compiler = sys.modules.get("torch.compiler")
    return hasattr(compiler, "is_dynamo_compiling") and compiler.is_dynamo_compiling()  # type: ignore[union-attr]


def _handle(event: str, arguments: tuple[Any, ...]) -> None:
    if getattr(_this_thread, "is_busy", False):
        return
    with unwatched():
        for kind, name in _accesses(event, arguments, sys._getframe(1).f_back):
            for listener, started_in in _listeners:
                has_moved = kind.is_of_a_path and (here := os.getcwd()) != started_in  # noqa: PTH109
                listener(kind, os.path.join(here, name) if has_moved else name)  # noqa: PTH118


def _accesses(
    event: str, arguments: tuple[Any, ...], caller: FrameType | None
) -> Iterator[tuple[Kind, str]]:
    if event in ("__getitem__", "__iter__"):
        yield from _variables(arguments[1:], caller)
    elif _is_our_own_inquiry(event, caller):
        return
    elif event == "open":
        flags = arguments[2]
        if not flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
            yield from _at(Kind.FILE, arguments[0])
        if flags & (os.O_WRONLY | os.O_RDWR):
            is_new = flags & (os.O_TRUNC | os.O_EXCL)
            yield from _at(Kind.REPLACED if is_new else Kind.ALTERED, arguments[0])
    elif event == "sqlite3.connect":
        for _, name in _at(Kind.FILE, arguments[0]):
            name = name[5:].partition("?")[0] if name.startswith("file:") else name
            for file in (name, f"{name}-wal"):
                yield from ((Kind.FILE, file), (Kind.ALTERED, file))
    elif event in _CHANGED_ARGUMENTS:
        is_from_a_descriptor = arguments[-1] not in (-1, None)
        if not (is_from_a_descriptor or (event == "os.mkdir" and stamp(arguments[0]) != ABSENT)):
            for path in arguments[: _CHANGED_ARGUMENTS[event]]:
                yield from _at(Kind.REPLACED, path)
    elif event in _COMMAND_ARGUMENT:
        command = arguments[_COMMAND_ARGUMENT[event]]
        if not _is_a_library_loading(caller):
            for word in command if isinstance(command, list | tuple) else [command]:
                for part in {os.fsdecode(word), *re.split(r"""[\s='"<>|;]+""", os.fsdecode(word))}:
                    yield from _at(Kind.HANDED_ON, part)
    elif event == "import":
        if caller and _is_the_users(caller):  # It may fail today, or find another file tomorrow.
            for folder in (entry or "." for entry in sys.path):
                for ending in (".py", "/__init__.py"):
                    yield from _at(Kind.STATUS, f"{folder}/{arguments[0].split('.')[0]}{ending}")
        yield from _at(Kind.FILE, arguments[1])
    elif _is_a_library_loading(caller):
        return
    elif event in ("os.listdir", "os.scandir"):
        if not (caller and "importlib" in caller.f_code.co_filename):
            yield from _at(Kind.FOLDER, arguments[0] or ".")
    elif event == "getcwd":
        yield Kind.WORKING_FOLDER, ""
    elif arguments:
        yield from _at(Kind.LINK if event == "readlink" else Kind.STATUS, arguments[0])


def _at(kind: Kind, path: Any) -> Iterator[tuple[Kind, str]]:
    if not isinstance(path, str | bytes | os.PathLike) or not (name := os.fsdecode(path)):
        return
    if kind is Kind.FILE and name.endswith(".pyc"):
        with suppress(ValueError):
            name = importlib.util.source_from_cache(name)
    if library := library_at(name):
        if kind is Kind.FILE and name.endswith((".py", ".so")):
            yield Kind.LIBRARY, library
    elif not _NOT_DATA.match(name):
        yield kind, name


def _variables(names: tuple[Any, ...], caller: FrameType | None) -> Iterator[tuple[Kind, str]]:
    """Without a name, the caller goes through all of them."""
    through = set()
    while caller and library_at(caller.f_code.co_filename) == STANDARD:
        through.add(caller.f_code.co_name)
        caller = caller.f_back
    library = library_at(caller.f_code.co_filename) if caller else STANDARD
    is_by_name = bool(names) and through.isdisjoint(("__iter__", "copy"))
    is_a_copy = not (is_by_name and through)  # `dict(os.environ)` also asks for each by name.
    if is_a_copy and (library == THINWIRE or _is_a_library_loading(caller)):
        return
    if not names:
        yield Kind.ENVIRONMENT, ""
    elif is_by_name and isinstance(names[0], str | bytes):
        name = os.fsdecode(names[0])
        if library is None or not differs_by_launch(name):
            yield Kind.VARIABLE, name


def _is_the_users(frame: FrameType) -> bool:
    return library_at(frame.f_code.co_filename) is None


def _is_our_own_inquiry(event: str, frame: FrameType | None) -> bool:
    """To tell jobs apart and to hide secrets, thinwire looks at all that the arguments name."""
    while frame and library_at(frame.f_code.co_filename) == STANDARD:
        frame = frame.f_back
    if not frame or library_at(file := frame.f_code.co_filename) != THINWIRE:
        return False
    is_about_status = event not in _EVENTS and not file.startswith(f"{THINWIRE}/data/cache/")
    return is_about_status or file == f"{THINWIRE}/worker/identity.py"


def _is_a_library_loading(frame: FrameType | None) -> bool:
    while frame and not _is_the_users(frame):
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") != "__main__":
            return True
        frame = frame.f_back
    return False
