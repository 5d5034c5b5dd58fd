"""Ask a rank and the processes under it where they are."""

import contextlib
import linecache
import os
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass

import psutil

from thinwire.diagnose.frames import Frame, main_thread_of_dump
from thinwire.diagnose.secrets import shortened
from thinwire.launch.supervision.family import descendants
from thinwire.launch.supervision.status import Helper
from thinwire.worker.scratch import STACK_SIGNAL, Scratch

_ANSWER_SECONDS = 0.3
_FETCHERS = ("_utils/fetch.py", "data/fetching.py", "data/reading.py")


@dataclass(frozen=True)
class Dump:
    name: str
    pid: int
    text: str


def take_stacks(
    root: int, main: int, thread: int | None, scratch: Scratch, deadline: float
) -> list[Dump]:
    """The rank's own comes first. Those that miss the deadline are left out."""
    workers = scratch.workers()
    others = [process.pid for process in descendants(root) if process.pid != main]
    dumps = []
    for pid in (main, *sorted(others, key=lambda pid: pid not in workers)):
        name = (
            "main process"
            if pid == main
            else f"loader worker {workers[pid]}"
            if pid in workers
            else "child process"
        )
        if pid == main or time.monotonic() < deadline:
            # A signal would cut short a native sleep, so the heartbeat's thread takes it.
            asked = thread if thread and pid == main and sys.platform == "linux" else pid
            dumps.append(Dump(name, pid, _ask(asked, scratch)))
    return dumps


def busy_helpers(dumps: Iterable[Dump], scratch: Scratch) -> list[Helper]:
    """Leave out workers that only wait for their next task."""
    helpers = []
    for dump in dumps:
        stack = with_source(main_thread_of_dump(dump.text))
        starts = [
            at for at, frame in enumerate(stack) if frame.function in ("_worker_loop", "_bootstrap")
        ]
        own_work = stack[starts[-1] :] if starts else stack
        if any(not frame.is_library or frame.path.endswith(_FETCHERS) for frame in own_work):
            helpers.append(
                Helper(f"{dump.name} (pid {dump.pid})", own_work, _open_file(dump.pid, scratch))
            )
    return helpers


def with_source(stack: Iterable[Frame]) -> list[Frame]:
    return [
        frame
        if frame.is_library
        else frame._replace(code=shortened(linecache.getline(frame.path, frame.line).strip(), 160))
        for frame in stack
    ]


def _ask(pid: int, scratch: Scratch) -> str:
    with contextlib.suppress(OSError), scratch.stacks.open(errors="replace") as file:
        file.seek(0, 2)
        os.kill(pid, STACK_SIGNAL)
        text, deadline = "", time.monotonic() + _ANSWER_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.02)
            if not (more := file.read()) and text:
                break
            text += more
        return text
    return ""


def _open_file(pid: int, scratch: Scratch) -> str:
    """The data file that it opened last, if it holds one."""
    with contextlib.suppress(psutil.Error):
        ignored = (str(scratch.folder), "/dev/", "/proc/")
        files = [
            file for file in psutil.Process(pid).open_files() if not file.path.startswith(ignored)
        ]
        reading = [file for file in files if getattr(file, "mode", "r") == "r" and file.fd > 2]
        return max(reading, key=lambda file: file.fd).path if reading else ""
    return ""
