"""Keep ranks with data of their own in step: one that runs out repeats its first batches."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator

from torch.distributed import DistError

from thinwire.comm import membership
from thinwire.data.epochs.position import Position, Step
from thinwire.data.ranks import store, waiting
from thinwire.errors import UsageError


def padded(
    steps: Iterator[Step], again: Callable[[], Iterator[Step]], key: str, start: Position
) -> Iterator[Step]:
    """`again` gives this rank's whole pass once more."""
    lengths, position, given, step = _Lengths(key), start, 0, Step(None, start)
    for given, step in enumerate(steps, 1):
        is_last = step.position.ended
        lengths.announce(given + (not is_last), is_final=is_last)
        position = dataclasses.replace(step.position, ended=is_last and not lengths.exceed(given))
        yield step._replace(position=position)
    lengths.announce(given, is_final=True)
    spares = itertools.islice(_repeated(again), position.padded, None)
    while lengths.exceed(given):
        batch, given = next(spares).batch, given + 1
        is_last = not lengths.exceed(given)
        position = dataclasses.replace(position, padded=position.padded + 1, ended=is_last)
        yield Step(batch, position, step.rest)


def _repeated(again: Callable[[], Iterator[Step]]) -> Iterator[Step]:
    while True:
        steps = again()
        if (first := next(steps, None)) is None:
            raise UsageError(
                f"rank {membership.current().rank} has run out of batches while others go on, and "
                "has none that it could repeat. Split the data evenly, or pass even=False"
            )
        yield first
        yield from steps


class _Lengths:
    """Each rank says how many steps it has at least. Only one that has run out waits to hear."""

    def __init__(self, key: str) -> None:
        self._key, self._members = f"length/{key}", membership.current()
        self._own = self._longest = 0
        self._going = set(range(self._members.size)) - {self._members.rank}
        waiting.serve(self._key)

    def announce(self, steps: int, *, is_final: bool) -> None:
        # A step that was promised is taken, even if all its samples turn out to be bad.
        self._own = max(self._own, steps)
        self._longest = max(self._longest, steps)
        store.write(f"{self._key}/{self._members.rank}", [self._own, is_final])

    def exceed(self, steps: int) -> bool:
        def undecided() -> set[int]:
            for other in sorted(self._going):
                if self._longest > steps:
                    break
                theirs, is_final = store.read(f"{self._key}/{other}") or (0, False)
                self._longest = max(self._longest, theirs)
                self._going -= {other} if is_final else set()
            return set() if self._longest > steps else self._going

        with contextlib.suppress(DistError):  # The store goes with rank 0, which may be done.
            waiting.wait_for(self._key, undecided)
        return self._longest > steps
