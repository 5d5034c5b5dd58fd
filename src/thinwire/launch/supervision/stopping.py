"""Requests to stop, and how long ranks are waited for after one."""

import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import psutil
from torch.distributed.elastic.multiprocessing import SignalException

from thinwire.diagnose.finding import name_ranks
from thinwire.launch.supervision.activity import Activity
from thinwire.launch.supervision.family import Family
from thinwire.launch.supervision.watch import Watch

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_KEY_ECHO_SECONDS, _ECHO_SECONDS = 0.25, 5.0
"""A terminal or a scheduler, and a wrapper such as `timeout`, may each pass on one request."""
_LEFTOVER_PATIENCE = 3.0
"""For a process that has outlived its rank, and does no work."""


class StopRequests:
    """The signals that the launcher has received. The first asks, and a later one insists."""

    def __init__(self) -> None:
        self.first: signal.Signals | None = None
        self.insists = False
        self._first_at = 0.0
        self._is_deferring = False

    def listen(self) -> None:
        """Take over the signals that torch has just begun to handle."""
        for number in _SIGNALS:
            if callable(signal.getsignal(number)):
                signal.signal(number, self._handle)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Only note them, since an exception would cut the ranks' save short."""
        self._is_deferring = True
        try:
            yield
        finally:
            self._is_deferring = False

    def _handle(self, number: int, _: object) -> None:
        is_a_key = number in (signal.SIGINT, signal.SIGQUIT)
        if self.first is None:
            self.first, self._first_at = signal.Signals(number), time.monotonic()
        elif number == signal.SIGHUP:
            return  # A terminal that closes during a save.
        elif time.monotonic() - self._first_at > (_KEY_ECHO_SECONDS if is_a_key else _ECHO_SECONDS):
            self.insists = True
        else:
            return
        if not self._is_deferring:
            raise SignalException(f"received {self.first.name}", self.first)


class Stragglers:
    """This machine's processes that have not ended yet, and may be saving."""

    def __init__(
        self,
        watches: Sequence[Watch],
        family: Family | None,
        patience: float,
        patience_in_collectives: float,
        only: Callable[[Watch], bool] = lambda watch: watch.is_running,
    ) -> None:
        """Patience is in seconds without work. With a `family`, what outlives a rank counts too."""
        self._watches, self._family, self._counts = watches, family, only
        self._patience, self._in_collectives = patience, patience_in_collectives
        self._leftovers: dict[int, Activity] = {}
        self._since = time.monotonic()

    @property
    def have_ended(self) -> bool:
        """Cheap enough to ask often."""
        return not any(map(self._counts, self._watches)) and not (
            self._family and self._family.has_members
        )

    def at_work(self, *, afresh: bool) -> str:
        """Who is still worth waiting for, in words."""
        ranks = []
        for watch in self._watches:
            if self._counts(watch):
                watch.observe(afresh=afresh)
                patience = self._in_collectives if watch.status.waits_in else self._patience
                idle = min(watch.status.idle, time.monotonic() - self._since)
                if idle < patience or _awaits_disk(watch.script_pid):
                    ranks.append(watch.status.rank)
        leftovers = [f"process {pid}" for pid in self._leftovers_at_work()]
        return name_ranks(ranks) if ranks else ", ".join(leftovers[:3])

    def _leftovers_at_work(self) -> Iterator[int]:
        """Such as a script whose shell has died of the signal, or the ranks that it spawned."""
        if self._family is None:
            return
        scripts = {watch.script_pid for watch in self._watches}
        for pid in self._family.leftovers():
            activity = self._leftovers.setdefault(pid, Activity(pid))
            activity.observe({}, [], is_silent=False, output=0)
            patience = self._patience if pid in scripts else _LEFTOVER_PATIENCE
            if time.monotonic() - activity.worked_at < patience or _awaits_disk(pid):
                yield pid


def _awaits_disk(pid: int) -> bool:
    """No counter moves during a long fsync."""
    try:
        return bool(psutil.Process(pid).status() == psutil.STATUS_DISK_SLEEP)
    except psutil.Error:
        return False
