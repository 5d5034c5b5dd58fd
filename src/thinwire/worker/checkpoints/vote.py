"""Let all ranks act at one step on what only some of them have noticed.

A vote is counted when the next is cast, so that no step waits for the network. Each costs a
kilobyte and two round trips, so quick steps share one.
"""

import atexit
import os
import sys
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from thinwire.comm import membership
from thinwire.errors import UsageError

_SLOW_STEP_SECONDS = 1
"""Steps this slow can afford to wait for the count, and a pre-empted job cannot afford one more."""
_SECONDS_APART = 0.25
_MOST_STEPS_APART = 8
_STEPS_TO_TRUST_THE_PACE = 16
_AFTER_A_CRASH = timedelta(seconds=2)

_under_way: list[Any] = []
"""Votes that nobody has waited for, which may outlive their `StopVote`."""
os.register_at_fork(after_in_child=_under_way.clear)


class StopVote:
    def __init__(self) -> None:
        self._uncounted: list[tuple[Any, Tensor]] = []
        self._cast_at = time.monotonic()
        self._calls = self._last_vote = self._next_vote = 0
        self._pace = _SECONDS_APART
        """Seconds a step on the slowest rank, as of the last count."""
        atexit.unregister(_let_finish)
        atexit.register(_let_finish)  # Again, to run before what destroys the process group.

    def highest(self, step: int, *numbers: int) -> list[int]:
        """The highest of each over all ranks, as of the last vote, or zeros between votes."""
        if (members := membership.current()).size == 1:
            return list(numbers)
        self._calls += 1
        if self._calls < self._next_vote:
            return [0] * len(numbers)
        results = [[0] * len(numbers), *self._count()]
        micros = int(1e6 * (time.monotonic() - self._cast_at) / (self._calls - self._last_vote))
        vote = torch.tensor([step, -step, micros + 1, *numbers], dtype=torch.int64, device="cpu")
        work = dist.all_reduce(vote, dist.ReduceOp.MAX, members.cpu_group(), async_op=True)
        self._uncounted.append((work, vote))
        _under_way[:] = [*(each for each in _under_way if not each.is_completed()), work]
        if self._pace > _SLOW_STEP_SECONDS:
            results += self._count()
        most = min(self._calls // _STEPS_TO_TRUST_THE_PACE, _MOST_STEPS_APART)
        self._next_vote = self._calls + min(int(_SECONDS_APART / self._pace), most)
        self._last_vote, self._cast_at = self._calls, time.monotonic()
        return [max(column) for column in zip(*results, strict=True)]

    def _count(self) -> list[list[int]]:
        if not self._uncounted:
            return []
        work, vote = self._uncounted.pop()
        work.wait()
        latest, earliest, micros, *numbers = vote.tolist()
        self._pace = micros / 1e6
        if latest != -earliest:
            raise UsageError(
                f"one rank is at step {-earliest} while another is at step {latest}; call "
                "Checkpoints.step() on every rank, with the same number"
            )
        return [numbers]


def _let_finish() -> None:
    """A collective that is still running when Python shuts down can abort it.

    The vote of a late rank is awaited as any collective is. A crash must be reported at once.
    """
    limit = [_AFTER_A_CRASH] * hasattr(sys, "last_value")
    while _under_way:
        with suppress(RuntimeError):
            _under_way.pop().wait(*limit)
