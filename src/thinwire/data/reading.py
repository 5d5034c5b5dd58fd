"""Read one copy of an iterable dataset. This is what its workers run."""

import inspect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from thinwire.basics import randomness
from thinwire.data import faults
from thinwire.data.collating import Batching, Loaded
from thinwire.data.dealing import Hand, Share, deal
from thinwire.data.digest import digest
from thinwire.data.workers.task import BETWEEN, POSITION, Progress
from thinwire.errors import ThinwireError

_OPENING = 8
"""Streams that begin with the same so many samples are taken for copies of each other."""


class Open(NamedTuple):
    """Asks for a digest of how the stream begins."""

    epoch: int


class Read(NamedTuple):
    """Asks for a batch by its number, so that a new worker can find its way back to it."""

    epoch: int
    start: int
    share: Share
    number: int


class Portion(NamedTuple):
    loaded: Loaded
    dealt: int = 0
    is_last: bool = True


@dataclass
class Reading(Batching):
    max_bad: int
    _stream: "_Stream | None" = field(default=None)

    def __call__(self, task: Open | Read, progress: Progress) -> str | Portion:
        for at, death in progress.deadly.items():
            raise _dead_end(faults.died(None, at, death))
        stream = self._stream
        if stream is None or isinstance(task, Open):
            stream = self._stream = _Stream(self, task.epoch, progress)
        else:
            stream.progress = progress
            randomness.set_state(stream.random)
        try:
            return stream.mark if isinstance(task, Open) else self._read(stream, task)
        finally:
            stream.random = randomness.get_state()

    def _read(self, stream: "_Stream", task: Read) -> Portion:
        hand = stream.hand(task)
        stream.progress.cells[POSITION] = BETWEEN
        found, stream.faults = stream.faults, []
        if hand is None:
            return Portion(Loaded(None, found, is_empty=True))
        numbers, samples = zip(*hand.items, strict=True)
        # Its draws must not move the stream's, which a resume replays without collating.
        with randomness.preserved():
            randomness.seed_all(randomness.derive_seed(stream.mark, task.epoch, numbers[0]))
            batch = self.collate(list(samples), lambda at: faults.sample_name(numbers[at], None))
        return Portion(Loaded(batch, found), hand.dealt, hand.is_last)


class _Stream:
    def __init__(self, reading: Reading, epoch: int, progress: Progress) -> None:
        self.progress = progress
        self.faults: list[faults.Fault] = []
        self.random: dict[str, Any] = {}
        # All copies start from one seed, so that they shuffle their list of files alike.
        randomness.seed_all(randomness.derive_seed(reading.seed, epoch))
        if info := get_worker_info():  # A persistent worker's is still that of its first epoch.
            reading.take_place(info.id, info.num_workers, epoch)
        if hasattr(reading.dataset, "set_epoch"):
            reading.dataset.set_epoch(epoch)
        samples = self._numbered(reading)
        opening = list(itertools.islice(samples, _OPENING))
        self.mark = digest([sample for _, sample in opening])
        self._samples = itertools.chain(opening, samples)
        self._hands: Iterator[Hand] | None = None

    def hand(self, task: Read) -> Hand | None:
        if self._hands is None:
            hands = deal(itertools.islice(self._samples, task.start, None), task.share, heavy=True)
            self._hands = itertools.islice(hands, task.number, None)
        return next(self._hands, None)

    def _numbered(self, reading: Reading) -> Iterator[tuple[int, Any]]:
        samples, failures, latest = iter(reading.dataset), 0, None
        for at in itertools.count():
            self.progress.cells[POSITION] = at
            try:
                sample = next(samples)
            except StopIteration:
                # It may be a generator in a wrapper, which ends at its first error.
                if latest and not _could_be_last(reading.dataset, samples, at):
                    raise _dead_end(latest) from None
                return
            except Exception as error:
                latest, failures = faults.raised(None, at, error), failures + 1
                if inspect.isgenerator(samples):
                    raise _dead_end(latest) from None
                self.faults.append(latest)
                if failures > reading.max_bad:
                    return  # The ledger will have its say.
            else:
                latest = None
                yield at, sample


def _could_be_last(dataset: Any, samples: Any, count: int) -> bool:
    return (hasattr(dataset, "__len__") and count >= len(dataset)) or isinstance(samples, map)


def _dead_end(fault: faults.Fault) -> ThinwireError:
    advice = (
        "An iterable dataset cannot go on past that. Fix it, catch the error in `__iter__`, or "
        "give the dataset `__getitem__` and `__len__`, so that max_bad can skip it."
    )
    return ThinwireError("\n".join(filter(None, [f"cannot load {fault}", advice, fault.traceback])))
