"""One epoch of an iterable dataset.

Every worker of every rank opens it, and says how its copy begins. That shows whether the dataset
splits itself between workers, and between ranks. What it does not split, the loader does.
"""

import dataclasses
import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from thinwire.basics import peers
from thinwire.data.dealing import Share
from thinwire.data.ledger import Ledger
from thinwire.data.position import Position, Step
from thinwire.data.reading import Open, Portion, Read
from thinwire.data.workers.pool import InProcess, Pool
from thinwire.terminal import say


@dataclass
class Streamed:
    ledger: Ledger
    size: int
    even: bool
    drop_last: bool
    shard: bool
    prefetch: int
    splits_itself: bool = False
    """Between ranks. That is known once it has been opened."""

    def share(self) -> Share:
        rank, ranks = (0, 1) if self.splits_itself or not self.shard else peers.place()
        return Share(rank, ranks, self.size, self.even, self.drop_last)

    def open(self, pool: Pool | InProcess, position: Position) -> tuple[dict[str, int], int]:
        """The worker for each distinct stream, and `private_to`."""

        def marks() -> list[str]:
            tasks = [pool.submit(Open(position.epoch), worker) for worker in range(pool.size or 1)]
            return list(map(pool.result, tasks))

        rank, ranks = peers.place()
        everyone = peers.together(marks) if self.shard else [marks()] * ranks
        workers = {mark: everyone[rank].index(mark) for mark in everyone[rank]}
        is_shared = self.shard and all(set(theirs) == workers.keys() for theirs in everyone)
        if self.shard and not is_shared and not self.splits_itself and rank == 0:
            say(
                "the iterable dataset begins differently on each rank, so it is taken to split "
                "itself, and each rank reads all of its own. shard=False says so outright"
            )
        self.splits_itself = not is_shared
        return workers, 0 if is_shared else ranks

    def steps(
        self, pool: Pool | InProcess, position: Position, workers: dict[str, int], private_to: int
    ) -> Iterator[Step]:
        if position.done.keys() != workers.keys() or position.private_to != private_to:
            position = position.rewound(
                "the iterable dataset is split in another way, or does not repeat what was saved"
            )
        done = {mark: position.done.get(mark, 0) for mark in workers}
        share = self.share()
        lanes = {
            mark: self._portions(pool, worker, Read(position.epoch, done[mark], share, 0))
            for mark, worker in workers.items()
        }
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
            done[mark] += portion.dealt
            if portion.is_last:
                del lanes[mark]
            if not portion.loaded.is_empty:
                reached = Position(position.epoch, dict(done), not lanes, private_to)
                yield Step(portion.loaded.batch, reached)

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
