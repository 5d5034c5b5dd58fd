"""One epoch of an iterable dataset.

Every worker opens it, and says how its copy begins. That shows whether the dataset splits itself
between workers, and in the first epoch, between ranks. What it does not split, the loader does.
"""

import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from thinwire.comm import membership
from thinwire.data.agreement import OneStream
from thinwire.data.dealing import Share
from thinwire.data.digest import digest
from thinwire.data.ledger import Ledger
from thinwire.data.position import Plan, Position, Step
from thinwire.data.reading import OPENING, Open, Opened, Portion, Read
from thinwire.data.workers.pool import InProcess, Pool
from thinwire.errors import UsageError

_COMPARED = 128
"""Ranks whose streams begin with the same so many samples have them dealt out."""


class Copies(NamedTuple):
    opening: Open
    workers: dict[str, int]
    """The one that reads each distinct stream, by that stream's name."""
    marks: set[str]
    digests: list[str]


@dataclass
class Streamed:
    ledger: Ledger
    size: int
    even: bool
    drop_last: bool
    prefetch: int
    is_sized: bool
    _opened: Copies | None = None
    """What comparing has opened, so that the first pass need not open it again."""

    def share(self, is_own: bool) -> Share:
        rank, ranks = (0, 1) if is_own else membership.current().place
        return Share(rank, ranks, self.size, self.even, self.drop_last)

    def differs_by_rank(
        self, pool: Pool | InProcess, plan: Plan, gather: Callable[[Callable[[], Any]], list[Any]]
    ) -> bool:
        def digests() -> list[str]:
            self._opened = _open(pool, plan, _COMPARED)
            return self._opened.digests

        everyone = gather(digests)
        return any(theirs != everyone[0] for theirs in everyone)

    def steps(self, pool: Pool | InProcess, plan: Plan) -> Iterator[Step]:
        copies, self._opened, position = self._opened, None, plan.start
        if not copies or copies.opening != _opening(plan, _COMPARED):
            copies = _open(pool, plan, OPENING if pool.size > 1 or plan.follows_format_1 else 1)
        workers, private_to = copies.workers, membership.current().size if plan.is_own else 0
        # Format 1 has no entry for a copy that begins like another, and so has yet to be read.
        needed = copies.marks if plan.follows_format_1 else workers.keys()
        is_known = needed <= position.done.keys() <= workers.keys()
        if not is_known or position.private_to != private_to:
            position = position.rewound(
                "the iterable dataset is split in another way, or does not repeat what was saved"
            )
        done, share = (
            {mark: position.done.get(mark, 0) for mark in workers},
            self.share(plan.is_own),
        )
        # A stream that goes on where the last loop left it would lose what had been read ahead.
        reads_ahead = bool(self.is_sized or pool.size or share.ranks > 1 or plan.is_padded)
        lanes = {
            mark: self._portions(pool, worker, Read(copies.opening, done[mark], share, reads_ahead))
            for mark, worker in workers.items()
        }
        is_checked = plan.key and not plan.is_own
        checks = {mark: OneStream(f"{plan.key}/{at}") for at, mark in enumerate(workers)}
        for lane in lanes.values():
            next(lane)
        while lanes:
            mark = min(lanes, key=done.__getitem__)  # They take turns, also across a resume.
            portion = next(lanes[mark])
            assert portion
            # Several streams each have a sample 5.
            is_one_of_many = len(workers) > 1 or private_to > 1
            self.ledger.add(
                (
                    dataclasses.replace(fault, index=f"{fault.index} of stream {mark[:6]}")
                    if is_one_of_many
                    else fault
                    for fault in portion.loaded.faults
                ),
                position.epoch,
            )
            if is_checked:
                checks[mark].require(portion.trace)
            if portion.knows_its_worker and len(workers) < pool.size:
                raise UsageError(
                    "the iterable dataset began alike in all workers, so only one reads it, but it "
                    "has since asked get_worker_info() which worker it is in. Split it from its "
                    "first sample, or use one worker"
                )
            done[mark] += portion.dealt
            if portion.is_last:
                del lanes[mark]
            if not portion.loaded.is_empty:
                reached = Position(position.epoch, dict(done), not lanes, private_to)
                yield Step(portion.loaded.batch, reached)

    def again(self, pool: Pool | InProcess, plan: Plan) -> Iterator[Step]:
        return self.steps(pool, plan)

    def first(self, pool: Pool | InProcess, plan: Plan) -> Step | None:
        return next(self.steps(pool, plan), None)

    def _portions(
        self, pool: Pool | InProcess, worker: int, first: Read
    ) -> Iterator[Portion | None]:
        """It first yields None, once its worker has been set going."""
        tickets = (pool.submit(first._replace(number=n), worker) for n in itertools.count())
        window: deque[Any] = deque(itertools.islice(tickets, self.prefetch or 1))
        yield None
        while not (portion := pool.result(window.popleft())).is_last:
            window.append(next(tickets))
            yield portion
        yield portion


def _opening(plan: Plan, count: int) -> Open:
    return Open(plan.seed, plan.start.epoch, count, plan.follows_format_1)


def _open(pool: Pool | InProcess, plan: Plan, count: int) -> Copies:
    opening = _opening(plan, count)
    tickets = [pool.submit(opening, worker) for worker in range(pool.size or 1)]
    copies: list[Opened] = list(map(pool.result, tickets))
    is_split = len(copies) > 1 and any(each.knows_its_worker for each in copies)
    shorts = [each.short for each in copies]
    workers: dict[str, int] = {}
    for worker, copy in enumerate(copies):
        if is_split or shorts.index(copy.short) == worker:
            is_taken = copy.mark in workers or (is_split and not plan.follows_format_1)
            workers[digest([copy.mark, worker, len(copies)]) if is_taken else copy.mark] = worker
    digests = sorted({copies[worker].long for worker in workers.values()})
    return Copies(opening, workers, {each.mark for each in copies}, digests)
