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

from thinwire.data.bad_samples.tracking import BadSamples
from thinwire.data.batches.reading import OPENING, Open, Opened, Read, StreamBatch
from thinwire.data.digest import digest
from thinwire.data.epochs.position import Plan, Position, Step
from thinwire.data.ranks.checks import SameStreamCheck
from thinwire.data.workers.pool import Pool
from thinwire.errors import UsageError

_COMPARED = 128
"""Ranks whose streams begin with the same so many samples divide one stream among them."""


class Streams(NamedTuple):
    opening: Open
    workers: dict[str, int]
    """The one that reads each distinct stream, by that stream's name."""
    names: set[str]
    digests: list[str]


@dataclass
class IterableSource:
    bad_samples: BadSamples
    prefetch: int
    is_sized: bool
    _opened: Streams | None = None
    """What comparing has opened, so that the first pass need not open it again."""

    def differs_by_rank(
        self, pool: Pool, plan: Plan, gather: Callable[[Callable[[], Any]], list[Any]]
    ) -> bool:
        def digests() -> list[str]:
            self._opened = _open(pool, plan, _COMPARED)
            return self._opened.digests

        everyone = gather(digests)
        return any(theirs != everyone[0] for theirs in everyone)

    def steps(self, pool: Pool, plan: Plan) -> Iterator[Step]:
        copies, self._opened, position = self._opened, None, plan.start
        if not copies or copies.opening != _opening(plan, _COMPARED):
            copies = _open(pool, plan, OPENING if pool.size > 1 or plan.follows_format_1 else 1)
        workers, share, private_to = copies.workers, plan.share, plan.private_to
        # Format 1 has no entry for a copy that begins like another, and so has yet to be read.
        needed = copies.names if plan.follows_format_1 else workers.keys()
        is_known = needed <= position.done.keys() <= workers.keys()
        if plan.after and not is_known:
            raise UsageError(
                "the job's ranks have changed, and the iterable dataset does not repeat itself, "
                "so the rest of the epoch cannot be found. Give the same stream for the same epoch"
            )
        if not is_known or position.private_to != private_to:
            position = position.rewound(
                "the iterable dataset is split in another way, or does not repeat what was saved"
            )
        done = {name: position.done.get(name, 0) for name in workers}
        # A stream that goes on where the last loop left it would lose what had been read ahead.
        reads_ahead = bool(self.is_sized or pool.size or share.ranks > 1 or plan.is_padded)
        readers = {
            name: self._batches(pool, worker, Read(copies.opening, done[name], share, reads_ahead))
            for name, worker in workers.items()
        }
        is_checked = plan.key and not private_to
        checks = {name: SameStreamCheck(f"{plan.key}/{at}") for at, name in enumerate(workers)}
        for reader in readers.values():
            next(reader)
        while readers:
            name = min(readers, key=done.__getitem__)  # They take turns, also across a resume.
            read = next(readers[name])
            assert read
            # Several streams each have a sample 5.
            is_one_of_many = len(workers) > 1 or private_to > 1
            self.bad_samples.add(
                (
                    dataclasses.replace(fault, index=f"{fault.index} of stream {name[:6]}")
                    if is_one_of_many
                    else fault
                    for fault in read.loaded.faults
                ),
                position.epoch,
            )
            if is_checked:
                checks[name].require(read.trace)
            if read.knows_its_worker and len(workers) < pool.size:
                raise UsageError(
                    "the iterable dataset began alike in all workers, so only one reads it, but it "
                    "has since asked get_worker_info() which worker it is in. Split it from its "
                    "first sample, or use one worker"
                )
            done[name] += read.consumed
            if read.is_last:
                del readers[name]
            if not read.loaded.is_empty:
                reached = Position(position.epoch, dict(done), not readers, private_to)
                yield Step(read.loaded.batch, reached)

    def again(self, pool: Pool, plan: Plan) -> Iterator[Step]:
        return self.steps(pool, plan)

    def first(self, pool: Pool, plan: Plan) -> Step | None:
        return next(self.steps(pool, plan), None)

    def _batches(self, pool: Pool, worker: int, first: Read) -> Iterator[StreamBatch | None]:
        """It first yields None, once its worker has been set going."""
        tickets = (pool.submit(first._replace(number=n), worker) for n in itertools.count())
        window: deque[Any] = deque(itertools.islice(tickets, self.prefetch or 1))
        yield None
        while not (read := pool.result(window.popleft())).is_last:
            window.append(next(tickets))
            yield read
        yield read


def _opening(plan: Plan, count: int) -> Open:
    return Open(plan.seed, plan.start.epoch, count, plan.follows_format_1)


def _open(pool: Pool, plan: Plan, count: int) -> Streams:
    opening = _opening(plan, count)
    tickets = [pool.submit(opening, worker) for worker in range(pool.size or 1)]
    copies: list[Opened] = list(map(pool.result, tickets))
    is_split = len(copies) > 1 and any(each.knows_its_worker for each in copies)
    shorts = [each.short for each in copies]
    workers: dict[str, int] = {}
    for worker, copy in enumerate(copies):
        if is_split or shorts.index(copy.short) == worker:
            is_taken = copy.name in workers or (is_split and not plan.follows_format_1)
            workers[digest([copy.name, worker, len(copies)]) if is_taken else copy.name] = worker
    digests = sorted({copies[worker].long for worker in workers.values()})
    return Streams(opening, workers, {each.name for each in copies}, digests)
