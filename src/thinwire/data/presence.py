"""Wait for other ranks with no time limit, and notice when they will not come.

A rank that is late is waited for. One will not come if it has exited, if it is in a collective that
this rank has yet to reach, or if it waits here for something else. Each rank reports the first two
from a thread, since its script may never touch a loader.
"""

import atexit
import contextlib
import json
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist

from thinwire.basics import peers
from thinwire.data.torch_internals import collectives_begun
from thinwire.diagnose.finding import name_ranks
from thinwire.terminal import say

_REPORT_SECONDS = 0.25
_LONGEST_PAUSE = 0.2
_STEADY_SECONDS = 0.5
"""A thread's collective may put a rank ahead for a moment, so evidence must last this long."""
_NOTE_SECONDS = 60
_GONE = "gone"

_reporter: "_Reporter | None" = None
_served: deque[str] = deque(maxlen=256)


def report() -> None:
    """From here on, other ranks can tell where this one is. Calling it again does nothing."""
    global _reporter
    if _reporter and _reporter.is_current():
        return
    if _reporter:
        _reporter.stop()
    store = peers.store() if peers.place()[1] > 1 else None
    _reporter = _Reporter(store) if store else None


def read(key: str) -> Any:
    """None if no rank has written it."""
    return json.loads(_store().compare_set(key, "", "null"))


def write(key: str, value: Any) -> None:
    with contextlib.suppress(dist.DistError):  # The store goes with rank 0, which may be done.
        _store().set(key, json.dumps(value))


def swap(key: str, expected: Any, wanted: Any) -> Any:
    """The key's value afterwards. It must have been read before."""
    return json.loads(_store().compare_set(key, json.dumps(expected), json.dumps(wanted)))


def first(key: str, value: Any) -> Any:
    """The value of the first rank to ask."""
    return json.loads(_store().compare_set(key, "", json.dumps(value)))


def serve(key: str) -> None:
    """Say that a rank which waits for `key` is not waiting for this one."""
    _served.append(key)


def wait_for(key: str, absent: Callable[[], Iterable[int]], priority: int | None = 0) -> list[int]:
    """Wait until no rank is `absent`, or return those that will not come.

    Of ranks that wait for each other under different keys, the one with the least `priority` gives
    up, or else the first. With None, the others are known to be on their way.
    """
    rank, started, pause = peers.place()[0], time.monotonic(), 0.001
    is_announced = is_noted = False
    elsewhere: list[int] = []
    steady_since = started
    try:
        while missing := list(absent()):
            now = time.monotonic()
            if elsewhere and now - steady_since > _STEADY_SECONDS:
                return elsewhere
            if pause == _LONGEST_PAUSE and priority is not None:
                if not is_announced:
                    is_announced = True
                    write(f"waiting/{rank}", [key, priority])
                found = [other for other in missing if _is_elsewhere(other, key, priority)]
                elsewhere, steady_since = found, steady_since if elsewhere and found else now
            if now - started > _NOTE_SECONDS and not is_noted:
                is_noted = True
                say(
                    f"rank {rank} is waiting for {name_ranks(missing)} to reach a loader. One that "
                    "not all ranks use should have shard=False and even=False"
                )
            time.sleep(pause)
            pause = min(pause * 1.5, _LONGEST_PAUSE)
    finally:
        if is_announced:
            write(f"waiting/{rank}", None)
    return []


def _is_elsewhere(other: int, key: str, priority: int) -> bool:
    if (begun := read(f"collectives/{other}")) == _GONE:
        return True
    if begun and any(begun.get(group, 0) > own for group, own in collectives_begun().items()):
        return True
    theirs, their_priority = read(f"waiting/{other}") or (key, priority)
    is_another = theirs != key and theirs not in _served
    return is_another and (priority, peers.place()[0]) < (their_priority, other)


def _store() -> dist.Store:
    store = peers.store()
    assert store
    return store


class _Reporter:
    def __init__(self, store: dist.Store) -> None:
        self._world = weakref.ref(dist.group.WORLD)  # Destroying the group must free it.
        self._key, self._stopping = f"collectives/{dist.get_rank()}", threading.Event()
        store.set(self._key, "null")  # The store may have served an earlier process group.
        self._thread = threading.Thread(
            target=self._run, args=(store,), name="thinwire-presence", daemon=True
        )
        self._thread.start()
        atexit.register(self.stop)

    def is_current(self) -> bool:
        return dist.is_initialized() and self._world() is dist.group.WORLD

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join(_STEADY_SECONDS)

    def _run(self, store: dist.Store) -> None:
        seen = told = None
        with contextlib.suppress(dist.DistError):
            while not self._stopping.wait(_REPORT_SECONDS) and self.is_current():
                earlier, seen = seen, collectives_begun()
                if seen == earlier != told:  # A rank that trains briskly sends nothing.
                    store.set(self._key, json.dumps(told := seen))
            store.set(self._key, json.dumps(_GONE))
