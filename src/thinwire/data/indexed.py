"""One epoch of an indexed dataset."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from thinwire.comm import membership
from thinwire.data.agreement import require_one_order
from thinwire.data.collating import Loaded
from thinwire.data.dealing import deal
from thinwire.data.digest import digest
from thinwire.data.fetching import Request
from thinwire.data.ledger import Ledger
from thinwire.data.order import Order
from thinwire.data.position import Plan, Position, Step
from thinwire.data.workers.pool import InProcess, Pool, in_order
from thinwire.errors import ThinwireError

_OPENING = 64
"""So many items of an epoch identify its order, and stand in for batches that are all bad."""


@dataclass
class Indexed:
    order: Order
    ledger: Ledger
    prefetch: int

    def steps(self, pool: Pool | InProcess, plan: Plan) -> Iterator[Step]:
        steps = self._steps(pool, plan, self.order.items(plan), self.prefetch * pool.size)
        step = next(steps, None)
        self.order.note_progress()
        while step:
            yield step
            step = next(steps, None)

    def again(self, pool: Pool | InProcess, plan: Plan) -> Iterator[Step]:
        self.order.rewind()
        return self.steps(pool, plan)

    def first(self, pool: Pool | InProcess, plan: Plan) -> Step | None:
        with self.order.aside(plan) as items:
            return next(self._steps(pool, plan, items, 0), None)

    def _steps(
        self, pool: Pool | InProcess, plan: Plan, items: Iterator[Any], ahead: int
    ) -> Iterator[Step]:
        position, epoch, share = plan.start, plan.start.epoch, self.order.share(plan.is_own)
        opening = list(itertools.islice(items, _OPENING))
        mark = digest(opening)
        private_to = membership.current().size if plan.is_own else 0
        if plan.key and not plan.is_own:
            require_one_order(plan.key, mark)
        if position.private_to != private_to:
            position = position.rewound("each rank has its own samples, and the ranks have changed")
        elif mark not in position.done:
            position = position.rewound("the sampler does not repeat the order that was saved")
        done = position.done.get(mark, 0)

        def request(items: list[Any]) -> Request:
            draws = items[0] if self.order.is_batched else items
            return Request(plan.seed, epoch, draws, self.ledger.deadly)

        hands = deal(itertools.islice(itertools.chain(opening, items), done, None), share)
        for hand, loaded in in_order(pool, hands, lambda hand: request(hand.items), ahead):
            self.ledger.add(loaded.faults, epoch)
            if loaded.is_empty and share.even:
                spares = _stand_ins(opening, done + share.rank, len(hand.items))
                loaded = self._first_good(pool, map(request, spares))
            done += hand.dealt
            if not loaded.is_empty:
                yield Step(loaded.batch, Position(epoch, {mark: done}, hand.is_last, private_to))

    def _first_good(self, pool: Pool | InProcess, requests: Iterator[Request]) -> Loaded:
        for request in requests:
            loaded: Loaded = pool.result(pool.submit(request))
            self.ledger.add(loaded.faults, request.epoch)
            if not loaded.is_empty:
                return loaded
        example = next((f", such as {fault}" for fault in self.ledger.faults.values()), "")
        raise ThinwireError(f"a whole batch is bad, and so is all that could replace it{example}")


def _stand_ins(opening: list[Any], start: int, count: int) -> Iterator[list[Any]]:
    for first in range(start, start + len(opening), count):
        yield [opening[at % len(opening)] for at in range(first, first + count)]
