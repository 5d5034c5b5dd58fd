"""Wait for other ranks with no time limit, and notice when they will not come.

A rank that is late is waited for. One will not come if it has exited, if it is in a collective that
this rank has yet to reach, or if it waits here for something else. Each rank reports the first two
from a thread, since its script may never touch a loader.
"""

import functools
import math
import time
from collections import deque
from collections.abc import Callable, Iterable

from thinwire.basics.waiting import waiting_for_ranks
from thinwire.comm import membership
from thinwire.data.ranks import store
from thinwire.data.torch_internals import collectives_begun
from thinwire.diagnose.finding import name_ranks
from thinwire.terminal import say

_SHORTEST_PAUSE, _LONGEST_PAUSE, _PAUSE_SHARE = 0.001, 3, 0.1
"""Pauses grow with the wait, or supervision would take the polling for work."""
_STEADY_SECONDS = 0.5
"""A thread's collective may put a rank ahead for a moment, so evidence must last this long."""
_NOTE_SECONDS = 60

_served: deque[str] = deque(maxlen=256)


def serve(key: str) -> None:
    """Say that a rank which waits for `key` is not waiting for this one."""
    _served.append(key)


@waiting_for_ranks("a loader")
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
            if priority is None or waited < store.REPORT_SECONDS:
                unsure_at = waited
            elif not is_announced:
                is_announced, unsure_at = True, waited
                store.write(f"waiting/{rank}", [key, priority])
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
            store.write(f"waiting/{rank}", None)
    return []


def _is_elsewhere(other: int, key: str, priority: int, own: dict[str, int]) -> bool:
    if (begun := store.read(f"collectives/{other}")) == store.GONE:
        return True
    if begun and any(begun.get(group, 0) > count for group, count in own.items()):
        return True
    theirs, their_priority = store.read(f"waiting/{other}") or (key, priority)
    is_another = theirs != key and theirs not in _served
    return is_another and (priority, membership.current().rank) < (their_priority, other)
