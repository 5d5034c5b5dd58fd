"""Read one copy of an iterable dataset. This is what its workers run."""

import functools
import hashlib
import inspect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from thinwire.basics import randomness
from thinwire.data import torch_internals
from thinwire.data.bad_samples import faults
from thinwire.data.batches.collating import BatchWork, Loaded
from thinwire.data.digest import digest
from thinwire.data.order.sharding import Shard, Share, shards, shards_lazily
from thinwire.data.workers.task import BETWEEN, POSITION, Progress
from thinwire.errors import ThinwireError

OPENING = 8
"""So many samples tell workers' copies apart."""


class Open(NamedTuple):
    """Asks how the stream begins."""

    seed: int
    epoch: int
    samples: int
    """How many to read now."""
    follows_format_1: bool


class Opened(NamedTuple):
    name: str
    """Names the stream in a saved state, however it is read."""
    short: str
    long: str
    """Digests of its first `OPENING` samples, and of all that were read."""
    knows_its_worker: bool


class Read(NamedTuple):
    """Asks for a batch by its number, so that a new worker can find its way back to it."""

    opening: Open
    start: int
    share: Share
    reads_ahead: bool
    number: int = 0


class Trace(NamedTuple):
    """All that a stream has given so far."""

    samples: int
    has_ended: bool
    digest: str


class StreamBatch(NamedTuple):
    loaded: Loaded
    trace: Trace
    knows_its_worker: bool
    consumed: int = 0
    is_last: bool = True


@dataclass
class StreamReader(BatchWork):
    max_bad: int
    _stream: "_Stream | None" = field(default=None)

    def __call__(self, task: Open | Read, progress: Progress) -> Opened | StreamBatch:
        for at, death in progress.deadly.items():
            raise _cannot_go_on(faults.died(None, at, death))
        stream = self._stream
        if stream is None or isinstance(task, Open):
            opening = task if isinstance(task, Open) else task.opening
            stream = self._stream = _Stream(self, opening, progress)
        else:
            stream.progress = progress
            randomness.set_state(stream.random)
        try:
            return stream.opened if isinstance(task, Open) else self._read(stream, task)
        finally:
            stream.random = randomness.get_state()

    def _read(self, stream: "_Stream", task: Read) -> StreamBatch:
        shard = stream.shard(task)
        stream.progress.cells[POSITION] = BETWEEN
        found, stream.faults = stream.faults, []
        seen = stream.trace(), torch_internals.has_asked_which_worker()
        if shard is None:
            return StreamBatch(Loaded(None, found, is_empty=True), *seen)
        numbers, samples = zip(*shard.items, strict=True)
        seed, epoch, _, follows_format_1 = task.opening
        parts = (stream.opened.name, epoch, numbers[0], *[seed] * (not follows_format_1))
        # Its draws must not move the stream's, which a resume replays without collating.
        with randomness.preserved():
            randomness.seed_all(randomness.derive_seed(*parts))
            batch = self.collate(list(samples), lambda at: faults.sample_name(numbers[at], None))
        return StreamBatch(Loaded(batch, found), *seen, shard.consumed, shard.is_last)


class _Stream:
    def __init__(self, reading: StreamReader, task: Open, progress: Progress) -> None:
        self.progress = progress
        self.faults: list[faults.Fault] = []
        self.random: dict[str, Any] = {}
        # All copies start from one seed, so that they shuffle their list of files alike.
        randomness.seed_all(randomness.derive_seed(task.seed, task.epoch))
        if reading.place:  # A persistent worker's is still that of its first epoch.
            reading.take_place(task.seed, task.epoch)
        if hasattr(reading.dataset, "set_epoch"):
            reading.dataset.set_epoch(task.epoch)
        samples = self._numbered(reading)
        opening = list(itertools.islice(samples, min(task.samples, OPENING)))
        short, first = (digest([sample for _, sample in part]) for part in (opening, opening[:1]))
        knows_its_worker = bool(reading.place) and torch_internals.has_asked_which_worker()
        opening += itertools.islice(samples, max(task.samples - OPENING, 0))
        long = digest([short, *(sample for _, sample in opening[OPENING:])])
        name = short if task.follows_format_1 else first
        self.opened = Opened(name, short, long, knows_its_worker)
        self._samples: Iterator[tuple[int, Any]] = itertools.chain(iter(opening), samples)
        self._shards: Iterator[Shard] | None = None
        self._count, self._has_ended, self._hash = 0, False, hashlib.sha256()

    def shard(self, task: Read) -> Shard | None:
        if self._shards is None:
            skipped = itertools.islice(self._samples, task.start, None)
            rest = self._traced(skipped) if task.share.ranks > 1 else skipped
            divide = functools.partial(shards, heavy=True) if task.reads_ahead else shards_lazily
            self._shards = itertools.islice(divide(rest, task.share), task.number, None)
        return next(self._shards, None)

    def trace(self) -> Trace:
        return Trace(self._count, self._has_ended, self._hash.hexdigest()[:32])

    def _traced(self, samples: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
        for at, sample in samples:
            self._count += 1
            self._hash.update(digest(sample).encode())
            yield at, sample
        self._has_ended = True

    def _numbered(self, reading: StreamReader) -> Iterator[tuple[int, Any]]:
        samples, failures, latest = iter(reading.dataset), 0, None
        for at in itertools.count():
            self.progress.cells[POSITION] = at
            try:
                sample = next(samples)
            except StopIteration:
                # It may be a generator in a wrapper, which ends at its first error.
                if latest and not _could_be_last(reading.dataset, samples, at):
                    raise _cannot_go_on(latest) from None
                return
            except Exception as error:
                latest, failures = faults.raised(None, at, error), failures + 1
                if inspect.isgenerator(samples):
                    raise _cannot_go_on(latest) from None
                self.faults.append(latest)
                if failures > reading.max_bad:
                    return  # The loader will say that they are too many.
            else:
                latest = None
                yield at, sample


def _could_be_last(dataset: Any, samples: Any, count: int) -> bool:
    return (hasattr(dataset, "__len__") and count >= len(dataset)) or isinstance(samples, map)


def _cannot_go_on(fault: faults.Fault) -> ThinwireError:
    advice = (
        "An iterable dataset cannot go on past that. Fix it, catch the error in `__iter__`, or "
        "give the dataset `__getitem__` and `__len__`, so that max_bad can skip it."
    )
    return ThinwireError("\n".join(filter(None, [f"cannot load {fault}", advice, fault.traceback])))
