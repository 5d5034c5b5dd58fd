"""Divide one sequence among all ranks, a step at a time.

Every step takes the next stretch of it. So one number says how far an epoch has come, whatever
the number of ranks and the size of a batch.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple


class Share(NamedTuple):
    rank: int
    ranks: int
    size: int
    """Items that one rank takes in a step."""
    even: bool
    drop_last: bool

    def steps(self, items: int) -> int:
        whole, rest = divmod(items, self.ranks * self.size)
        return whole + (not self.drop_last and rest > (0 if self.even else self.rank))


class Shard(NamedTuple):
    """One rank's items for one step."""

    items: list[Any]
    consumed: int
    """Items that this step took, over all ranks."""
    is_last: bool


def shards(items: Iterator[Any], share: Share, *, heavy: bool = False) -> Iterator[Shard]:
    """`heavy` items are samples, of which other ranks' must not pile up in memory."""
    rank, ranks = share.rank, share.ranks
    stretch = _take(items, share, heavy)
    while stretch:
        following = _take(items, share, heavy)
        lacking = ranks - len(following)
        if share.even and following and 0 < lacking <= len(stretch) - ranks:
            # The last step borrows from this one, so that no rank needs a repeated sample.
            stretch, following = stretch[:-lacking], stretch[-lacking:] + following
        if not share.even and len(following) <= rank:
            following = []
        own = stretch[rank::ranks] or ([stretch[rank % len(stretch)]] if share.even else [])
        if own:
            yield Shard(own, len(stretch), not following)
        stretch = following


def shards_lazily(items: Iterator[Any], share: Share) -> Iterator[Shard]:
    """For one rank. It never reads ahead, and so does not know which shard is the last."""
    while stretch := _take(items, share, heavy=False):
        yield Shard(stretch, len(stretch), is_last=False)


def _take(items: Iterator[Any], share: Share, heavy: bool) -> list[Any]:
    wanted = share.ranks * share.size
    stretch: list[Any] = []
    if heavy and share.ranks > 1:
        for at, item in enumerate(itertools.islice(items, wanted)):
            stretch.append(item)
            if at >= share.ranks and at % share.ranks != share.rank:
                stretch[at - share.ranks] = None  # Too far back to be borrowed.
    else:
        stretch += itertools.islice(items, wanted)
    return [] if share.drop_last and len(stretch) < wanted else stretch
