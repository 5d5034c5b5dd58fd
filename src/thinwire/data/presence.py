"""Wait for other ranks with no time limit, and notice when they will not come.

A rank that is late is waited for. One will not come if it has exited, if it is in a collective that
this rank has yet to reach, or if it waits here for something else. Each rank reports the first two
from a thread, since its script may never touch a loader.
"""

import _thread
import atexit
import contextlib
import functools
import json
import math
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch.distributed as dist

from thinwire.comm import membership
from thinwire.data.torch_internals import collectives_begun
from thinwire.diagnose.finding import name_ranks
from thinwire.terminal import say

_REPORT_SECONDS = 0.25
_CPU_SHARE = 0.02
"""The most of a core that reporting may take."""
_SHORTEST_PAUSE, _LONGEST_PAUSE, _PAUSE_SHARE = 0.001, 3, 0.1
"""Pauses grow with the wait, or supervision would take the polling for work."""
_STEADY_SECONDS = 0.5
"""A thread's collective may put a rank ahead for a moment, so evidence must last this long."""
_NOTE_SECONDS, _EXIT_SECONDS = 60, 2
_GONE = "gone"

_reporter: "_Reporter | None" = None
_starting = threading.Lock()
_served: deque[str] = deque(maxlen=256)


def report() -> None:
    """From here on, other ranks can tell where this one is. Calling it again does nothing."""
    global _reporter
    if membership.current().size == 1 or (_reporter and _reporter.is_current()):
        return
    with _starting:
        if _reporter and not _reporter.is_current():
            _reporter.stop()
            _reporter = None
        _reporter = _reporter or _Reporter()


def read(key: str) -> Any:
    """None if no rank has written it."""
    return first(key, None)


def write(key: str, value: Any) -> None:
    with contextlib.suppress(dist.DistError), _store() as store:
        store.set(key, json.dumps(value))


def swap(key: str, expected: Any, wanted: Any) -> Any:
    """The key's value afterwards. It must have been read before."""
    with _store() as store:
        return json.loads(store.compare_set(key, json.dumps(expected), json.dumps(wanted)))


def first(key: str, value: Any) -> Any:
    """The value of the first rank to ask."""
    with _store() as store:
        return json.loads(store.compare_set(key, "", json.dumps(value)))


def serve(key: str) -> None:
    """Say that a rank which waits for `key` is not waiting for this one."""
    _served.append(key)


def wait_for(key: str, absent: Callable[[], Iterable[int]], priority: int | None = 0) -> list[int]:
    """Wait until no rank is `absent`, or return one that will not come.

    Of ranks that wait for each other under different keys, the one with the least `priority` gives
    up, or else the first. With None, the others are known to be on their way.
    """
    rank, started = membership.current().rank, time.monotonic()
    is_announced = is_noted = False
    turn, unsure_at = 0, 0.0
    own = functools.lru_cache(1)(lambda _: collectives_begun(is_exact=True))

    def is_elsewhere(other: int, priority: int) -> bool:
        # A thread of the script's may go on with collectives meanwhile.
        return _is_elsewhere(other, key, priority, own(str(collectives_begun())))

    try:
        while missing := sorted(absent()):
            waited = time.monotonic() - started
            if priority is None or waited < _REPORT_SECONDS:
                unsure_at = waited
            elif not is_announced:
                is_announced, unsure_at = True, waited
                write(f"waiting/{rank}", [key, priority])
            elif not is_elsewhere(other := missing[turn % len(missing)], priority):
                turn, unsure_at = turn + 1, math.inf
            elif waited - (unsure_at := min(unsure_at, waited)) > _STEADY_SECONDS:
                return [other] if other in absent() else wait_for(key, absent, priority)
            if waited > _NOTE_SECONDS and not is_noted:
                is_noted = True
                say(
                    f"rank {rank} is waiting for {name_ranks(missing)} to reach a loader. One that "
                    "not all ranks use should have shard=False and even=False"
                )
            time.sleep(min(max(waited * _PAUSE_SHARE, _SHORTEST_PAUSE), _LONGEST_PAUSE))
    finally:
        if is_announced:
            write(f"waiting/{rank}", None)
    return []


def _is_elsewhere(other: int, key: str, priority: int, own: dict[str, int]) -> bool:
    if (begun := read(f"collectives/{other}")) == _GONE:
        return True
    if begun and any(begun.get(group, 0) > count for group, count in own.items()):
        return True
    theirs, their_priority = read(f"waiting/{other}") or (key, priority)
    is_another = theirs != key and theirs not in _served
    return is_another and (priority, membership.current().rank) < (their_priority, other)


@contextlib.contextmanager
def _store() -> Iterator[dist.Store]:
    """Without a launcher the store is rank 0's, and goes when that is done."""
    report()
    assert _reporter
    with _reporter.store() as store:
        yield store


class _Reporter:
    def __init__(self) -> None:
        self._world = weakref.ref(dist.group.WORLD)  # Destroying the group must free it.
        self._store, self._pid = membership.current().store(), os.getpid()
        self._key = f"collectives/{dist.get_rank()}"
        self._stopping, self._stopped = threading.Event(), threading.Event()
        self._tell(None)  # The store may have served an earlier process group.
        # Not a `threading.Thread`, which the script could list and wait for.
        _thread.start_new_thread(self._run, ())
        atexit.register(self.stop)

    def is_current(self) -> bool:
        return dist.is_initialized() and self._world() is dist.group.WORLD

    @contextlib.contextmanager
    def store(self) -> Iterator[dist.Store]:
        if self._store is None:  # Torch would print a stack at each further try.
            raise dist.DistError("the job's store has gone")
        try:
            yield self._store
        except dist.DistNetworkError:
            self._store = None
            raise

    def stop(self) -> None:
        if os.getpid() == self._pid:
            self._stopping.set()
            self._stopped.wait(_EXIT_SECONDS)

    def _run(self) -> None:
        seen = told = None
        rests_until = 0.0
        try:
            while not self._stopping.wait(_REPORT_SECONDS) and self.is_current():
                earlier, seen = seen, collectives_begun()
                # A rank that trains briskly sends nothing.
                if seen == earlier != told and time.monotonic() > rests_until:
                    told, spent = seen, time.thread_time()
                    self._tell(collectives_begun(is_exact=True))
                    rests_until = time.monotonic() + (time.thread_time() - spent) / _CPU_SHARE
            self._tell(_GONE)
        finally:
            self._store = self._store if self.is_current() else None
            self._stopped.set()

    def _tell(self, news: Any) -> None:
        with contextlib.suppress(dist.DistError), self.store() as store:
            store.set(self._key, json.dumps(news))
