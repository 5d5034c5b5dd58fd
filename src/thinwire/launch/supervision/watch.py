"""Keep one local rank's status up to date."""

import contextlib
import dataclasses
import json
import os
import socket
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from thinwire.diagnose.explain import scan_text
from thinwire.diagnose.frames import Frame, main_thread_of_dump
from thinwire.diagnose.secrets import redact, shortened
from thinwire.launch.supervision.activity import Activity
from thinwire.launch.supervision.autopsy import perform_autopsy, read_messages
from thinwire.launch.supervision.logs import Log
from thinwire.launch.supervision.stacks import busy_helpers, take_stacks, with_source
from thinwire.launch.supervision.status import Collective, Status
from thinwire.worker.scratch import Scratch, read

_MISSED_BEATS = 3
_STATES = {
    psutil.STATUS_STOPPED: "it is stopped, by SIGSTOP or Ctrl-Z",
    psutil.STATUS_DISK_SLEEP: "it is blocked in the kernel, on a disk or a driver",
}


class Watch:
    def __init__(
        self, rank: int, process: subprocess.Popen[bytes], scratch: Scratch, log: Log, pulse: float
    ) -> None:
        self._process, self._scratch, self._log, self._pulse = process, scratch, log, pulse
        self._activity = Activity(process.pid)
        self._main = process.pid
        self._handled = ""
        self.can_beat = True
        """Whether the disk has room for its heartbeat."""
        self._thread: int | None = None
        self.status = Status(rank=rank, host=socket.gethostname(), pid=process.pid)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    @property
    def script_pid(self) -> int:
        """Another than the rank's own, where a shell has started the script."""
        return self._main

    @property
    def saver_pid(self) -> int | None:
        """The process that saves a checkpoint when it is asked to stop, if there is one."""
        return int(pid) if (pid := read(self._scratch.saver)) else None

    @property
    def has_just_ended(self) -> bool:
        """An uncaught exception counts at once, since a rank can hang on its way out."""
        if self.status.exit_code is not None:
            return False
        return self._process.poll() is not None or (
            not self.status.casualty and self._scratch.traceback.exists()
        )

    def note_end(self, memory_kills: Callable[[], int | None]) -> None:
        self.status = dataclasses.replace(self.status, exit_code=self._process.poll())
        if self.status.exit_code != 0 and not self.status.casualty:
            casualty = perform_autopsy(self.status, self._scratch, self._log.tail, memory_kills())
            self.status = dataclasses.replace(self.status, casualty=casualty)

    @property
    def is_cleaning_up(self) -> bool:
        """Whether it has raised, and is still running its `finally` blocks or exit handlers."""
        status = self.status
        has_raised = status.casualty or status.unwinding or self._scratch.traceback.exists()
        return (
            bool(has_raised)
            and self._process.poll() is None
            and not _awaits_threads(status.stack)
            and not status.waits_in
        )

    @property
    def awaits_children(self) -> bool:
        return any(
            frame.path.endswith("/multiprocessing/util.py") and frame.function == "_exit_function"
            for frame in self.status.stack
        )

    @property
    def own_exit_status(self) -> int | None:
        """Known only once it has cleaned up, which may be after the job was ruled a failure."""
        code = self._process.poll()
        return code if code and code > 0 else None

    def pass_on(self, number: int) -> None:
        """To the script alone, also where a shell started it."""
        with contextlib.suppress(OSError):
            if self._process.poll() is None:
                os.kill(self.saver_pid or self._main, number)

    def observe(self, *, afresh: bool) -> None:
        if self.status.exit_code is not None:
            return
        if afresh:
            self._activity = Activity(self._process.pid)
        beat: dict[str, Any] = json.loads(read(self._scratch.heartbeat) or "{}")
        if not self.can_beat:  # Its last beat is stale, so it is judged from outside.
            beat = {key: beat[key] for key in ("pid", "thread") if key in beat}
        if "pid" in beat and not psutil.pid_exists(beat["pid"]):
            beat = {}  # A shell script has gone on to its next command.
        self._main, self._thread = beat.get("pid", self._process.pid), beat.get("thread")
        stack = [Frame(*each) for each in beat.get("stack", ())]
        is_silent = (
            "stack" in beat and time.monotonic() - beat["time"] > _MISSED_BEATS * self._pulse
        )
        worked_at = self._activity.worked_at
        self._activity.observe(beat, stack, is_silent=is_silent, output=self._log.size)

        started = beat.get("started", {})
        news: dict[str, Any] = {
            "idle": time.monotonic() - self._activity.worked_at,
            "exiting": "exiting" in beat,
            "is_silent": is_silent,
            "collectives": started.get("0", max(started.values(), default=self.status.collectives)),
            "pending": [] if is_silent else [Collective(*each) for each in beat.get("pending", ())],
        }
        if afresh or not self.status.examined or self._activity.worked_at != worked_at:
            spins = "it spins in a loop that changes nothing" if beat.get("spinning") else ""
            news |= {"stack": stack, "examined": False, "helpers": [], "condition": spins}
        if (handled := beat.get("handling", "")) != self._handled:
            self._handled = handled
            news["unwinding"] = read_messages(self.status, handled) if handled else None
        self.status = dataclasses.replace(self.status, **news)

    def examine(self, file: Path, deadline: float) -> None:
        """Take stacks by signal. That is safest on a process at rest, so it is done only then."""
        own, *others = dumps = take_stacks(
            self._process.pid, self._main, self._thread, self._scratch, deadline
        )
        with (
            contextlib.suppress(OSError),
            open(file, "a", encoding="utf-8", opener=_privately) as saved,
        ):
            for dump in dumps:
                title = (
                    f"rank {self.status.rank}, {dump.name}, pid {dump.pid}, at "
                    f"{time.strftime('%H:%M:%S')}"
                )
                saved.write(f"== {title}\n{redact(dump.text) or 'no answer'}\n\n")
        self._activity.overlook_latest()
        # A rank that cannot answer was last seen a moment before it stuck, which could mislead.
        stack = main_thread_of_dump(own.text)
        self.status = dataclasses.replace(
            self.status,
            examined=True,
            condition=self._condition(stack),
            stack=with_source(stack),
            helpers=busy_helpers(others, self._scratch)[:2],
        )

    def complete_log(self) -> None:
        crashes = sorted(self._scratch.folder.glob("crash*.txt"))
        for path in (*crashes, self._scratch.traceback):
            self._log.add(read(path).encode())
        if self._handled and self.status.exit_code is None and not self._scratch.traceback.exists():
            self._log.add(
                f"Stopped while it was handling:\n{self._handled}".encode(errors="replace")
            )

    def _condition(self, stack: list[Frame]) -> str:
        with contextlib.suppress(psutil.Error):
            if state := _STATES.get(psutil.Process(self._main).status()):
                return state
        if self.status.is_silent:
            return "it holds the GIL in native code"
        if _awaits_threads(stack):
            return "its script has ended, but a thread that is not a daemon keeps it alive"
        _, died, rest = self._log.tail.rpartition(b"Exception in thread")
        if died and (clues := scan_text(rest).clues):
            return f"earlier, one of its threads died of {shortened(clues[0].event.text, 200)}"
        return self.status.condition


def _privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _awaits_threads(stack: list[Frame]) -> bool:
    return (
        bool(stack) and stack[0].path.endswith("/threading.py") and stack[0].function == "_shutdown"
    )
