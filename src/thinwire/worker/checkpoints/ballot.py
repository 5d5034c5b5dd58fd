"""Let all ranks act at one step on what only some of them have noticed.

A vote is cast at each step and counted at the next, so that no step waits for the network.
"""

import time
import weakref
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from thinwire.basics import peers
from thinwire.errors import UsageError

_SLOW_STEP_SECONDS = 1
"""Steps this slow can afford to wait for the count, and a pre-empted job cannot afford one more."""
_LAST_COUNT = timedelta(seconds=2)


class Ballot:
    def __init__(self) -> None:
        self._uncounted: list[tuple[Any, Tensor]] = []
        self._cast_at, self._is_slow = time.monotonic(), False
        weakref.finalize(self, _let_finish, self._uncounted)

    def highest(self, step: int, *numbers: int) -> list[int]:
        """The highest of each over all ranks, as of this step or the one before."""
        if peers.place()[1] == 1:
            return list(numbers)
        results = [[0] * len(numbers), *self._count()]
        is_slow = time.monotonic() - self._cast_at > _SLOW_STEP_SECONDS
        vote = torch.tensor([step, -step, is_slow, *numbers], dtype=torch.int64, device="cpu")
        work = dist.all_reduce(vote, dist.ReduceOp.MAX, peers.cpu_group(), async_op=True)
        self._uncounted.append((work, vote))
        if self._is_slow:
            results += self._count()
        self._cast_at = time.monotonic()
        return [max(column) for column in zip(*results, strict=True)]

    def _count(self) -> list[list[int]]:
        if not self._uncounted:
            return []
        work, vote = self._uncounted.pop()
        work.wait()
        latest, earliest, self._is_slow, *numbers = vote.tolist()
        if latest != -earliest:
            raise UsageError(
                f"one rank is at step {-earliest} while another is at step {latest}; call "
                "Checkpoints.step() on every rank, with the same number"
            )
        return [numbers]


def _let_finish(uncounted: list[tuple[Any, Tensor]]) -> None:
    """A collective that is still running when Python shuts down can abort it."""
    for work, _ in uncounted:
        with suppress(RuntimeError):
            work.wait(_LAST_COUNT)
