"""Keep one local rank's status up to date."""

import contextlib
import dataclasses
import os
import re
import socket
import subprocess
import time
from pathlib import Path
from typing import Any

import psutil

from thinwire.diagnose.explain import scan_text
from thinwire.diagnose.frames import Frame, main_thread_of_dump
from thinwire.diagnose.secrets import shortened
from thinwire.launch.monitoring import deaths, exit_cause, heartbeats, stacks
from thinwire.launch.monitoring.activity import Activity
from thinwire.launch.monitoring.stacks import own_stack, with_source
from thinwire.launch.monitoring.status import Status
from thinwire.launch.processes.children import Child
from thinwire.launch.processes.logs import Log
from thinwire.launch.processes.rank_links import RankLink
from thinwire.worker.agent_link import MEETING
from thinwire.worker.rank_folder import read

_MISSED_BEATS = 3
_EXIT_SECONDS = 2.0
"""After `sys.exit`, for the process to end by itself."""
_WATCHDOGS_LOG = re.compile(rb"\[[IWEF]\d+ [\d:.]+ (?:ProcessGroupNCCL|FlightRecorder)\w*\.[ch]pp:")
_STATES = {
    psutil.STATUS_STOPPED: "it is stopped, by SIGSTOP or Ctrl-Z",
    psutil.STATUS_DISK_SLEEP: "it is blocked in the kernel, on a disk or a driver",
}


class RankMonitor:
    def __init__(
        self,
        rank: int,
        process: subprocess.Popen[bytes] | Child,
        link: RankLink,
        log: Log,
        interval: float,
    ) -> None:
        """`interval` is the seconds between its heartbeats."""
        self._process, self.link, self._log, self._interval = process, link, log, interval
        self._activity = Activity(process.pid)
        self._handled: tuple[str, dict[str, Any] | None] = "", None
        self._printed = self._seen = 0
        self.script_pid = process.pid
        """Another than the rank's own, where a shell has started the script."""
        self.status = Status(rank=rank, host=socket.gethostname(), pid=process.pid)
        self.apart: set[int] = set()
        """The processes under it that have monitors of their own."""

    def for_child(self, rank: int, child: Child, link: RankLink) -> "RankMonitor":
        """It writes to its parent's streams."""
        return RankMonitor(rank, child, link, self._log, self._interval)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    @property
    def printed(self) -> int:
        """Bytes, so far."""
        return self._log.size

    @property
    def has_just_ended(self) -> bool:
        """An uncaught exception counts at once, since a rank can hang on its way out."""
        lingers = self.link.exit and time.time() - self.link.exit["time"] > _EXIT_SECONDS
        has_just_raised = bool(self.link.traceback or lingers) and not self.status.failure
        is_news = has_just_raised and (self.link.traceback or not self._was_stopped)
        return self.status.exit_code is None and bool(is_news or not self.is_running)

    @property
    def _was_stopped(self) -> bool:
        return isinstance(self._process, Child) and bool(self._process.stopped_at)

    def note_end(self, memory_kills: int | None) -> None:
        link, counts = self.link, heartbeats.counts_in(self.link.heartbeat)
        status = dataclasses.replace(self.status, exit_code=self._process.poll(), **counts)
        self.status = status
        has_failed = link.traceback or (status.exit_code != 0 and not self._was_stopped)
        # The code of a child that nobody has waited for is unknown.
        is_good = status.exit_code == 0 and not isinstance(self._process, Child)
        if has_failed and not is_good and not status.failure:
            status = dataclasses.replace(
                status,
                asked_status=link.exit.get("status", 0),
                failed_at=exit_cause.stack_at_failure(link),
                callback=stacks.blocked_callback(read(link.folder.crash())),
            )
            failure = exit_cause.cause_of_exit(status, link, self._log.tail, memory_kills)
            self.status = dataclasses.replace(status, failure=failure)
            self.observe(afresh=True)  # An earlier wait must not cut its exit handlers short.

    @property
    def is_cleaning_up(self) -> bool:
        """Whether it has raised, and is still running its `finally` blocks or exit handlers."""
        status = self.status
        has_raised = status.failure or status.unwinding or self.link.traceback or self.link.exit
        awaits_ranks = status.is_parent and self.awaits_children
        is_held_up = _awaits_threads(status.stack) or status.waits_in or awaits_ranks
        return bool(has_raised and self.is_running and not is_held_up)

    @property
    def awaits_children(self) -> bool:
        return any(
            frame.path.endswith("/multiprocessing/util.py") and frame.function == "_exit_function"
            for frame in self.status.stack
        )

    @property
    def own_exit_status(self) -> int | None:
        """It may be known only after the job has failed, and the rank may never finish exiting."""
        code = self._process.poll()
        return code if code and code > 0 else self.link.exit.get("status")

    def handles(self, number: int) -> bool:
        return number in self.link.heartbeat.get("handles", ())

    def pass_on(self, number: int) -> None:
        """To the script alone, also where a shell started it."""
        with contextlib.suppress(OSError):
            if self.is_running:
                os.kill(self.link.saver_pid or self.script_pid, number)

    def observe(self, *, afresh: bool) -> None:
        if self.status.exit_code is not None:
            return
        if afresh:
            self._activity = Activity(self._process.pid)
        beat = self.link.heartbeat
        pid = beat.get("pid", self._process.pid)
        if pid != self._process.pid and not psutil.pid_exists(pid):
            beat = {}  # A shell script has gone on to its next command.
        self.script_pid = beat.get("pid", self._process.pid)
        stack = self._own([Frame(*each) for each in beat.get("stack", ())])
        silence = time.monotonic() - beat["time"] if "stack" in beat else 0
        is_silent = silence > _MISSED_BEATS * self._interval
        worked_at, has_failed = self._activity.worked_at, bool(self.status.failure)
        self._activity.observe(
            beat,
            stack,
            is_silent=is_silent,
            output=self._own_output(),
            apart=self.apart,
            has_failed=has_failed,
        )
        news = heartbeats.news_in(beat, is_silent=is_silent)
        news["idle"] = time.monotonic() - self._activity.worked_at
        place = self.link.place
        is_meeting = place and place.stage == "meeting" and news["declared_wait"] == MEETING
        news["awaited_size"] = place.size if place and is_meeting else 0
        if afresh or not self.status.examined or self._activity.worked_at != worked_at:
            spins = "it spins in a loop that changes nothing" if beat.get("spinning") else ""
            news |= {"stack": stack, "examined": False, "children": [], "condition": spins}
        if (handled := (beat.get("handling", ""), beat.get("handling_exit"))) != self._handled:
            (raised, asked), self._handled = handled, handled
            news["unwinding"] = exit_cause.read_messages(self.status, raised) if raised else None
            if asked:
                news["unwinding"] = exit_cause.asked_exit(self.status, asked, self._log.tail)
            news["asked_status"] = (self.link.exit or asked or {}).get("status", 0)
        if news["has_ended"] and news["idle"] >= self._interval:
            news["last_output"] = deaths.last_lines(self._log.tail, 4)
        self.status = dataclasses.replace(self.status, **news)

    def examine(self, file: Path, deadline: float) -> None:
        """Take stacks by signal. That is safest on a process at rest, so it is done only then."""
        dumps = stacks.take_stacks(
            self._process.pid, self.script_pid, self.link, deadline, self.apart
        )
        own, *others = dumps
        with contextlib.suppress(OSError), contextlib.closing(Log(file, lambda _: None)) as saved:
            for name, pid, text in dumps:
                title = f"{self.status.name}, {name}, pid {pid}, at {time.strftime('%T')}"
                saved.add(f"== {title}\n{text or 'no answer'}\n\n".encode())
        self._activity.overlook_latest()
        # A rank that cannot answer was last seen a moment before it stuck, which could mislead.
        stack = self._own(main_thread_of_dump(own.text))
        self.status = dataclasses.replace(
            self.status,
            examined=True,
            condition=self._condition(),
            stack=with_source(stack),
            children=stacks.busy_children(others)[:2],
            callback=stacks.blocked_callback(own.text),
        )

    def complete_log(self) -> None:
        if isinstance(self._process, Child) and not self.link.place:
            return  # It has printed its own traceback.
        for path in sorted(self.link.folder.path.glob("crash*.txt")):
            self._log.add(read(path).encode())
        self._log.add(self.link.traceback.encode())
        if self._handled[0] and self.status.exit_code is None and not self.link.traceback:
            note = f"Stopped while it was handling:\n{self._handled[0]}"
            self._log.add(note.encode(errors="replace"))

    def _own_output(self) -> int:
        """When a collective times out, NCCL's watchdog logs and writes a dump on every rank."""
        new, self._seen = self._log.size - self._seen, self._log.size
        if new and _WATCHDOGS_LOG.search(self._log.tail[-new:]):
            self._activity.overlook_latest()
        else:
            self._printed += new
        return self._printed

    def _own(self, stack: list[Frame]) -> list[Frame]:
        return own_stack(stack) if isinstance(self._process, Child) else stack

    def _condition(self) -> str:
        with contextlib.suppress(psutil.Error):
            if state := _STATES.get(psutil.Process(self.script_pid).status()):
                return state
        if self.status.is_silent and self.link.heartbeat.get("asks_gpu"):
            return "its GPU's driver does not answer"
        if self.status.is_silent:
            return "it holds the GIL in native code"
        _, died, rest = self._log.tail.rpartition(b"Exception in thread")
        if died and (clues := scan_text(rest).clues):
            return f"earlier, one of its threads died of {shortened(clues[0].event.text, 200)}"
        return self.status.condition


def _awaits_threads(stack: list[Frame]) -> bool:
    return any(at.path.endswith("/threading.py") and at.function == "_shutdown" for at in stack)
