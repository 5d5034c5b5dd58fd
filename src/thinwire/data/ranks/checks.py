"""Notice ranks whose shares would overlap, or leave samples out."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.distributed import DistError
from torch.utils.data import Subset

from thinwire.comm import membership
from thinwire.data.batches.reading import Trace
from thinwire.data.digest import digest
from thinwire.data.epochs.position import Position, Step
from thinwire.data.ranks import store, waiting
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


def _odd_rank(facts: list[dict[str, Any]], name: str) -> int | None:
    return next((rank for rank, each in enumerate(facts) if each[name] != facts[0][name]), None)


def require_one_dataset(facts: list[dict[str, Any]], *, may_differ_in_size: bool) -> None:
    if (odd := _odd_rank(facts, "samples")) and not may_differ_in_size:
        theirs, first = facts[odd]["samples"], facts[0]["samples"]
        problem = f"the dataset has {theirs} samples on rank {odd}, but {first} on"
    elif odd := _odd_rank(facts, "subset"):
        problem = f"the dataset is another Subset on rank {odd} than on"
    else:
        return
    raise UsageError(
        f"{problem} rank 0. Give all ranks the same files and the same split; or {_OWN_DATA}"
    )


def require_one_length(facts: list[dict[str, Any]]) -> None:
    if all(each["items"] is not None for each in facts) and (odd := _odd_rank(facts, "items")):
        raise UsageError(f"the samplers of ranks 0 and {odd} differ in length, {_ORDER_ADVICE}")


def require_one_order(key: str, opening: str) -> None:
    if odd := _differs(f"order/{key}", opening):
        raise UsageError(
            f"ranks {odd[0]} and {membership.current().rank} put the samples in different orders, "
            f"{_ORDER_ADVICE}"
        )


class SameStreamCheck:
    """Compares a stream that ranks divide with the furthest that any rank has read. None waits."""

    def __init__(self, key: str) -> None:
        self._key, self._is_new = f"stream/{key}", True
        self._furthest: Any = None

    def require(self, own: Trace) -> None:
        with contextlib.suppress(DistError):  # The store goes with rank 0, which may be done.
            if self._is_new:
                self._is_new, self._furthest = False, store.read(self._key)
            while True:
                theirs = Trace(*(self._furthest or (-1, False, "")))
                first, last = sorted([own, theirs])
                is_level = first.samples == last.samples
                if first.digest != last.digest if is_level else first.has_ended:
                    raise UsageError(
                        "the iterable dataset began alike on all ranks, and so was divided, but "
                        f"it differs within {last.samples} samples. Give all ranks the same "
                        f"stream; or {_OWN_DATA}"
                    )
                if own <= theirs:
                    return
                self._furthest = store.swap(self._key, self._furthest, own)


def note_cut(key: str, steps: int) -> None:
    store.write(f"cut/{key}", [membership.current().rank, steps])


def checked(
    steps: Iterator[Step], key: str, start: Position, *, is_shared: bool, is_in_step: bool
) -> Iterator[Step]:
    """`steps`, or an error if the other ranks do not take this pass too."""
    participation, count = _Participation(key, start, is_shared), 0
    for count, step in enumerate(steps, 1):
        if is_in_step and count > 1 and (count.bit_count() == 1 or step.position.ended):
            participation.require_no_cut(count)
        if step.position.ended:
            participation.join()
            if count > 1:  # A loop under zip() never comes back for more.
                participation.require_all()
        yield step
        participation.join()  # A peek at one batch is no loop.
    participation.join()
    participation.require_all()


class _Participation:
    def __init__(self, key: str, start: Position, is_shared: bool) -> None:
        self._key, self._start, self._is_shared = key, start, is_shared
        self._has_joined = False
        self._members = membership.current()
        self._absent = set(range(self._members.size)) - {self._members.rank}

    def join(self) -> None:
        if self._has_joined or not self._is_shared:
            return
        self._has_joined, place = True, f"item {sum(self._start.done.values())}"
        if odd := _differs(f"start/{self._key}", place):
            raise UsageError(
                f"rank {self._members.rank} began epoch {self._start.epoch} at {place}, but "
                f"rank {odd[0]} at {odd[1]}. Restore the loader on every rank, from the same step"
            )
        waiting.serve(self._key)
        store.write(f"present/{self._key}/{self._members.rank}", True)

    def require_all(self) -> None:
        def absent() -> set[int]:
            self._absent = {r for r in self._absent if not store.read(f"present/{self._key}/{r}")}
            return self._absent

        with contextlib.suppress(DistError):
            if self._is_shared and (missing := waiting.wait_for(self._key, absent)):
                raise UsageError(
                    f"rank {self._members.rank} has had only its share of epoch "
                    f"{self._start.epoch}, and {name_ranks(missing)} did not loop over this loader "
                    "for the rest. For a loop on one rank, build another loader, with shard=False "
                    "and even=False"
                )

    def require_no_cut(self, count: int) -> None:
        with contextlib.suppress(DistError):
            if (cut := store.read(f"cut/{self._key}")) and cut[1] < count:
                raise UsageError(
                    f"rank {cut[0]} left epoch {self._start.epoch} after {cut[1]} step(s) and "
                    f"began the next, but rank {self._members.rank} went on, so their "
                    "shares would overlap. Leave a loop on all ranks at once. On one rank, look "
                    "at a batch with next(iter(loader)), or build another loader"
                )


def _differs(key: str, value: Any) -> tuple[int, Any] | None:
    """The first rank to ask and its value, if that is another."""
    with contextlib.suppress(DistError):
        first, theirs = store.first(key, [membership.current().rank, value])
        return None if theirs == value else (first, theirs)
    return None
