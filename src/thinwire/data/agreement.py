"""Notice ranks whose shares would overlap, or leave samples out."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.distributed import DistError
from torch.utils.data import Subset

from thinwire.comm import membership
from thinwire.data import presence
from thinwire.data.digest import digest
from thinwire.data.position import Position, Step
from thinwire.data.reading import Trace
from thinwire.diagnose.finding import name_ranks
from thinwire.errors import UsageError

_OWN_DATA = "if each rank is meant to have its own, pass shard=False"
_ORDER_ADVICE = (
    "so their shares would overlap. Seed the sampler or generator alike on all ranks; or if the "
    "sampler already gives each rank its share, pass shard=False"
)


def subset_of(dataset: Any) -> str:
    chosen = []
    while isinstance(dataset, Subset):
        chosen.append(np.asarray(dataset.indices))
        dataset = dataset.dataset
    return digest(chosen)


def _odd_one(offers: list[dict[str, Any]], name: str) -> int | None:
    return next((rank for rank, each in enumerate(offers) if each[name] != offers[0][name]), None)


def require_one_dataset(offers: list[dict[str, Any]], *, may_differ_in_size: bool) -> None:
    if (odd := _odd_one(offers, "samples")) and not may_differ_in_size:
        theirs, first = offers[odd]["samples"], offers[0]["samples"]
        problem = f"the dataset has {theirs} samples on rank {odd}, but {first} on"
    elif odd := _odd_one(offers, "subset"):
        problem = f"the dataset is another Subset on rank {odd} than on"
    else:
        return
    raise UsageError(
        f"{problem} rank 0. Give all ranks the same files and the same split; or {_OWN_DATA}"
    )


def require_one_length(offers: list[dict[str, Any]]) -> None:
    if all(each["items"] is not None for each in offers) and (odd := _odd_one(offers, "items")):
        raise UsageError(f"the samplers of ranks 0 and {odd} differ in length, {_ORDER_ADVICE}")


def require_one_order(key: str, mark: str) -> None:
    if odd := _differs(f"order/{key}", mark):
        raise UsageError(
            f"ranks {odd[0]} and {membership.current().rank} put the samples in different orders, "
            f"{_ORDER_ADVICE}"
        )


class OneStream:
    """Compares a stream that is dealt out with the furthest that any rank has read. None waits."""

    def __init__(self, key: str) -> None:
        self._key, self._is_new = f"stream/{key}", True
        self._furthest: Any = None

    def require(self, own: Trace) -> None:
        with contextlib.suppress(DistError):  # The store goes with rank 0, which may be done.
            if self._is_new:
                self._is_new, self._furthest = False, presence.read(self._key)
            while True:
                theirs = Trace(*(self._furthest or (-1, False, "")))
                first, last = sorted([own, theirs])
                is_level = first.samples == last.samples
                if first.digest != last.digest if is_level else first.has_ended:
                    raise UsageError(
                        "the iterable dataset began alike on all ranks, and so was dealt out, but "
                        f"it differs within {last.samples} samples. Give all ranks the same "
                        f"stream; or {_OWN_DATA}"
                    )
                if own <= theirs:
                    return
                self._furthest = presence.swap(self._key, self._furthest, own)


def note_cut(key: str, steps: int) -> None:
    presence.write(f"cut/{key}", [membership.current().rank, steps])


def attended(
    steps: Iterator[Step], key: str, start: Position, *, is_dealt: bool, is_in_step: bool
) -> Iterator[Step]:
    """`steps`, or an error if the other ranks do not take this pass too."""
    roll, count = _Roll(key, start, is_dealt), 0
    for count, step in enumerate(steps, 1):
        if is_in_step and count > 1 and (count.bit_count() == 1 or step.position.ended):
            roll.require_no_cut(count)
        if step.position.ended:
            roll.attend()
            if count > 1:  # A loop under zip() never comes back for more.
                roll.require_all()
        yield step
        roll.attend()  # A look at one batch is no loop.
    roll.attend()
    roll.require_all()


class _Roll:
    def __init__(self, key: str, start: Position, is_dealt: bool) -> None:
        self._key, self._start, self._is_dealt = key, start, is_dealt
        self._has_attended = False
        self._absent = set(range(membership.current().size)) - {membership.current().rank}

    def attend(self) -> None:
        if self._has_attended or not self._is_dealt:
            return
        self._has_attended, place = True, f"item {sum(self._start.done.values())}"
        if odd := _differs(f"start/{self._key}", place):
            raise UsageError(
                f"rank {membership.current().rank} began epoch {self._start.epoch} at {place}, but "
                f"rank {odd[0]} at {odd[1]}. Restore the loader on every rank, from the same step"
            )
        presence.serve(self._key)
        presence.write(f"present/{self._key}/{membership.current().rank}", True)

    def require_all(self) -> None:
        def absent() -> set[int]:
            self._absent = {
                r for r in self._absent if not presence.read(f"present/{self._key}/{r}")
            }
            return self._absent

        with contextlib.suppress(DistError):
            if self._is_dealt and (missing := presence.wait_for(self._key, absent)):
                raise UsageError(
                    f"rank {membership.current().rank} has had only its share of epoch "
                    f"{self._start.epoch}, and {name_ranks(missing)} did not loop over this loader "
                    "for the rest. For a loop on one rank, build another loader, with shard=False "
                    "and even=False"
                )

    def require_no_cut(self, count: int) -> None:
        with contextlib.suppress(DistError):
            if (cut := presence.read(f"cut/{self._key}")) and cut[1] < count:
                raise UsageError(
                    f"rank {cut[0]} left epoch {self._start.epoch} after {cut[1]} step(s) and "
                    f"began the next, but rank {membership.current().rank} went on, so their "
                    "shares would overlap. Leave a loop on all ranks at once. On one rank, look "
                    "at a batch with next(iter(loader)), or build another loader"
                )


def _differs(key: str, value: Any) -> tuple[int, Any] | None:
    """The first rank to ask and its value, if that is another."""
    with contextlib.suppress(DistError):
        first, theirs = presence.first(key, [membership.current().rank, value])
        return None if theirs == value else (first, theirs)
    return None
