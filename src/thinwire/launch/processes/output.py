"""Carry the ranks' output to the screen and to their logs, a whole line at a time."""

import contextlib
import os
import select
import selectors
import subprocess
import termios
import threading
import time
import tty
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from thinwire.launch.config.options import Launch
from thinwire.launch.processes.logs import Log

_BLOCKED_SECONDS = 0.5
_PROMPT_SECONDS = 0.05
"""How long a progress bar, or any text at a terminal, waits for the rest of its line."""
_PARTIAL_LINE_SECONDS = 10.0
"""For other text. On a busy machine, a rank may be paused in the middle of a `print`."""
_LONGEST_HELD = 1 << 20


@dataclass
class _Stream:
    log: Log
    number: int
    screen: int | None
    prefix: bytes
    patience: float
    ends: tuple[int, int]
    held: bytes = b""
    held_since: float = 0.0
    at_line_start: bool = True
    is_only_logged: bool = False
    """Whether some of it has not reached a screen."""

    def take(self, data: bytes) -> None:
        self._rescue(self.log.add(data, self.number))
        self.held_since = self.held_since if self.held else time.monotonic()
        self.held += data
        is_too_long = len(self.held) > _LONGEST_HELD
        self.release(len(self.held) if is_too_long else self.held.rfind(b"\n") + 1)

    def is_overdue(self, now: float) -> bool:
        return now - self.held_since > (_PROMPT_SECONDS if b"\r" in self.held else self.patience)

    def release(self, count: int) -> None:
        data, self.held = self.held[:count], self.held[count:]
        if not data:
            return
        lines = data[:-1].replace(b"\n", b"\n" + self.prefix) + data[-1:]
        if self.screen is None or not _write(self.screen, self.prefix * self.at_line_start + lines):
            self.is_only_logged = True
        self.at_line_start, self.held_since = data.endswith(b"\n"), time.monotonic()

    def finish(self) -> None:
        self.release(len(self.held))
        self._rescue(self.log.finish(self.number))

    def _rescue(self, unlogged: bytes) -> None:
        if self.screen is None:
            _write(self.number, unlogged)


class Output:
    """Where the launcher has a terminal, ranks get one too, so they print as under `python`."""

    def __init__(
        self, launch: Launch, folder: Path, ranks: list[int], on_failure: Callable[[OSError], None]
    ) -> None:
        self.logs = [Log(folder / f"rank-{rank}.log", on_failure) for rank in ranks]
        self.is_only_logged = False
        """Whether the logs hold the only copy of some output. Known once it is closed."""
        self.paths: dict[int, dict[int, str]] = {1: {}, 2: {}}
        """What each local rank should open as its standard output (1) and error (2)."""
        self._selector = selectors.DefaultSelector()
        self._lock = threading.Lock()
        self._closed = False
        self._carried_at = time.monotonic()
        for local_rank, log in enumerate(self.logs):
            routes = {number: _route(launch, local_rank, number) for number in (1, 2)}
            self.paths[1][local_rank] = self._open(log, 1, *routes[1])
            # One channel keeps the order of lines that are bound for one place.
            merged = routes[1] == (1, routes[2][1]) and routes[2][0] == 2 and _same_file(1, 2)
            self.paths[2][local_rank] = (
                self.paths[1][local_rank] if merged else self._open(log, 2, *routes[2])
            )
        self._thread = threading.Thread(target=self._pump, daemon=True)
        self._thread.start()

    @property
    def is_blocked(self) -> bool:
        """Whether the screen's reader has paused, as `less` does. The ranks then wait for it."""
        return time.monotonic() - self._carried_at > _BLOCKED_SECONDS

    def catch_up(self, *, finish_lines: bool = False) -> None:
        """Take in all that has been written so far. A blocked screen is not waited for."""
        if self._lock.acquire(timeout=1):
            try:
                for _ in range(64):
                    if not self._carry():
                        break
                for key in self._selector.get_map().values() if finish_lines else ():
                    key.data.finish()
            finally:
                self._lock.release()

    def close(self) -> None:
        self._closed = True
        self._thread.join()
        self.catch_up(finish_lines=True)
        for key in list(self._selector.get_map().values()):
            self.is_only_logged |= key.data.is_only_logged
            ours, theirs = key.data.ends
            os.close(theirs)
            _relay_survivors(ours, key.data.screen)
            os.close(ours)
        self._selector.close()
        for log in self.logs:
            log.close()

    def _open(self, log: Log, number: int, screen: int | None, prefix: bytes) -> str:
        if screen is not None and not prefix and os.isatty(screen):
            ours, theirs = os.openpty()
            tty.setraw(theirs)
            termios.tcsetwinsize(theirs, termios.tcgetwinsize(screen))
            path = os.ttyname(theirs)
        else:
            ours, theirs = os.pipe()
            path = f"/dev/fd/{theirs}"
        is_interactive = len(self.logs) == 1 or os.isatty(0) or os.isatty(number)
        patience = _PROMPT_SECONDS if is_interactive else _PARTIAL_LINE_SECONDS
        stream = _Stream(log, number, screen, prefix, patience, (ours, theirs))
        self._selector.register(ours, selectors.EVENT_READ, stream)
        return path

    def _pump(self) -> None:
        while not self._closed:
            self._selector.select(_PROMPT_SECONDS)
            with self._lock:
                self._carry()
            self._carried_at = time.monotonic()

    def _carry(self) -> bool:
        # The time comes first, so that a pause of this thread is not taken for one of a rank.
        now, ready = time.monotonic(), self._selector.select(0)
        for key, _ in ready:
            key.data.take(os.read(key.fd, 1 << 16))
        for key in self._selector.get_map().values():
            if key.data.is_overdue(now):
                key.data.release(len(key.data.held))
        return bool(ready)


def _route(launch: Launch, local_rank: int, stream: int) -> tuple[int | None, bytes]:
    """Where a stream is shown, if anywhere, and what goes before its lines."""

    def covers(setting: str) -> bool:
        by_rank = dict(each.split(":") for each in setting.split(",")) if ":" in setting else None
        return bool(int(by_rank.get(str(local_rank), 0) if by_rank else setting) & stream)

    shown = launch.local_ranks_filter.split(",")
    if launch.local_ranks_filter and str(local_rank) not in shown:
        return None, b""
    if covers(launch.tee):
        return stream, f"[{launch.role}{local_rank}]:".encode()
    return None if covers(launch.redirects) else stream, b""


def _relay_survivors(source: int, screen: int | None) -> None:
    """A process that a script left running in the background would die of a closed pipe."""
    poller = select.poll()
    poller.register(source)
    if not any(events & select.POLLHUP for _, events in poller.poll(0)):
        quiet = subprocess.DEVNULL
        with contextlib.suppress(OSError):
            subprocess.Popen(
                ["cat"], stdin=source, stdout=screen or quiet, stderr=quiet, start_new_session=True
            )


def _same_file(first: int, second: int) -> bool:
    try:
        return os.path.sameopenfile(first, second)
    except OSError:
        return False


def _write(file: int, data: bytes) -> bool:
    with contextlib.suppress(OSError):  # A closed pipe or a full disk must not end the job.
        while data:
            data = data[os.write(file, data) :]
    return not data
