"""Compare a setting across ranks before it can desynchronise their collectives.

This goes through the group's key-value store. A collective could not name a rank that never
arrives, and would be paired with whatever that rank sends next.
"""

import time
from collections import defaultdict
from collections.abc import Callable

import torch.distributed as dist

from thinwire.errors import UsageError

PATIENCE_SECONDS = 120.0
"""How long `compress()` waits for the other ranks, which DDP's constructor has just lined up."""

FIRST_STEP_PATIENCE_SECONDS = 1800.0
"""As long as torch waits for a collective: a first step may have data to load or code to build."""

_FAREWELL_SECONDS = 5


def require_agreement(
    group: dist.ProcessGroup, subject: str, value: str, *, remedy: str, patience: float
) -> None:
    """Raise on every rank unless all of them give `value` within `patience` seconds."""
    ranks_by_value = defaultdict(list)
    answers = ask_everyone(group, value, patience)
    for rank, given in zip(dist.get_process_group_ranks(group), answers, strict=True):
        silence = f"no answer within {patience:g} s"
        ranks_by_value[silence if given is None else given].append(str(rank))
    if len(ranks_by_value) > 1:
        lines = [
            f"  rank{'s' * (len(ranks) > 1)} {', '.join(ranks)}: {given}"
            for given, ranks in ranks_by_value.items()
        ]
        raise UsageError("\n".join([f"ranks disagree on {subject}:", *lines, remedy]))


def ask_everyone(group: dist.ProcessGroup, value: str, patience: float) -> list[str | None]:
    """Each rank's `value`, or None for one that gives none within `patience` seconds."""
    if group.size() == 1:
        return [value]
    store = group.get_group_store()
    occasion = store.add(f"thinwire/occasions/{group.rank()}", 1)
    keys = [f"thinwire/{occasion}/{member}" for member in range(group.size())]
    store.set(keys[group.rank()], value)
    complete = _poll(lambda: store.check(keys), patience)
    answers = [store.get(key).decode() if complete or store.check([key]) else None for key in keys]
    # The store may live in a rank that is about to raise and exit, so all read before any leaves.
    readers = f"thinwire/{occasion}/readers"
    store.add(readers, 1)
    if complete:
        _poll(lambda: store.add(readers, 0) == group.size(), _FAREWELL_SECONDS)
    return answers


def _poll(condition: Callable[[], bool], seconds: float) -> bool:
    deadline, pause = time.monotonic() + seconds, 0.001
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(2 * pause, 0.1)
    return True
