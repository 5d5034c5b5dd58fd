"""`DataLoader`: torch's, with ranks, epochs, bad samples and resuming taken care of."""

import contextlib
import dataclasses
import itertools
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from torch.utils import data

from thinwire.basics import peers
from thinwire.data import agreement
from thinwire.data.fetching import Fetching
from thinwire.data.indexed import Indexed
from thinwire.data.ledger import Ledger
from thinwire.data.order import Order
from thinwire.data.pinning import Pinner
from thinwire.data.position import FORMAT, Position, Step, position_in
from thinwire.data.reading import Reading
from thinwire.data.streamed import Streamed
from thinwire.data.workers.pool import InProcess, Pool
from thinwire.errors import UsageError, WarnOnce
from thinwire.terminal import say

T_co = TypeVar("T_co", covariant=True)

_NONE_LEFT, _ONE_LEFT, _MORE_LEFT = range(3)
_built_at: Counter[str] = Counter()
_last_shuffled: dict[str, int] = {}


class DataLoader(data.DataLoader[T_co]):
    """Takes the arguments of `torch.utils.data.DataLoader`, and these.

    Args:
        max_bad: How many distinct samples may fail, over all ranks, before loading stops.
        even: Give every rank the same number of steps. With False, as for evaluation, every
            sample is given exactly once, and a bad one is left out and not replaced.
        shard: With False, this rank takes all that its dataset and sampler give.
        seed: Fixes shuffling and augmentation. By default it is `generator`'s seed, or 0.

    A finished loop starts the next epoch. After `break` or a restore, the epoch continues.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        *arguments: Any,
        max_bad: int = 0,
        even: bool = True,
        shard: bool = True,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        try:
            super().__init__(dataset, batch_size, shuffle, *arguments, **options)
        except ValueError as error:
            raise UsageError(str(error)) from None
        for name, value in (("max_bad", max_bad), ("seed", seed or 0)):
            if not hasattr(value, "__index__") or value < 0:
                raise UsageError(f"{name} must be a whole number, 0 or more; got {value!r}")
        if self.timeout and not self.num_workers:
            raise UsageError("timeout needs num_workers above 0: only a worker can be interrupted")
        self.max_bad, self.even = int(max_bad), even
        self.seed = int(
            self.generator.initial_seed() if seed is None and self.generator else seed or 0
        )
        name, prefetch = _name_on_all_ranks(shard), self.prefetch_factor or 0
        if shuffle and seed is None and not self.generator:
            _note_rebuilding(name, dataset)
        self._name, self._is_in_step = name, even and shard
        self._iterators = self._loops = 0
        is_iterable = isinstance(dataset, data.IterableDataset)
        outcome = "replaced" if even and not is_iterable else "left out"
        self._ledger = Ledger(name, self.max_bad, f"a bad sample is {outcome}")
        self._source = (
            Streamed(self._ledger, batch_size or 1, even, self.drop_last, shard, prefetch)
            if is_iterable
            else Indexed(
                Order(self, shuffle=bool(shuffle), even=even, shard=shard),
                self._ledger,
                name,
                prefetch,
            )
        )
        self._position, self._was_restored = Position(), False
        self._steps: Iterator[Step] | None = None
        self._pool: Pool | InProcess | None = None
        self._pinner, self._warn_once = Pinner(), WarnOnce()

    @property
    def epoch(self) -> int:
        """The one under way, or about to start. It counts from 0."""
        return self._position.epoch

    def __len__(self) -> int:
        """This rank's steps in a whole epoch."""
        if isinstance(self._source, Indexed):
            return len(self._source.order)
        return self._source.share().steps(len(self.dataset))  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self._position.ended:
            # A run saved at its last batch has yet to do whatever follows the loop.
            owes_an_ending = self._was_restored
            self._next_epoch()
            if owes_an_ending:
                return iter(())
        self._iterators += 1
        return self._batches(self._iterators)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch given, as plain values."""
        facts = {"seed": self.seed, "samples": self._samples(), "bad": self._ledger.to_data()}
        return {"format": FORMAT, **dataclasses.asdict(self._position), **facts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        position, bad = position_in(state), state["bad"]
        if state["samples"] != self._samples():
            change = f"the dataset had {state['samples']} samples and now has {self._samples()}"
            position, bad = position.rewound(change), []
        self._stop()
        self._position, self._was_restored, self.seed = position, True, state["seed"]
        self._ledger.load(bad)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_steps": None, "_pool": None, "_is_in_step": False}

    def _list_bad_samples_in(self, folder: Path) -> None:
        self._ledger.list_in(folder)

    def _resharded(self, states: Iterator[Mapping[str, Any]], ranks: int) -> dict[str, Any]:
        """The state for any rank of a job of another size."""
        first, *others = states
        position_in(first)
        return {**first, "bad": [entry for state in (first, *others) for entry in state["bad"]]}

    def _batches(self, number: int) -> Iterator[Any]:
        start = self._position
        try:
            for count in itertools.count():
                if number != self._iterators:
                    raise UsageError(
                        "another loop over this loader has begun, and a loader has one position. "
                        "For loops inside or beside each other, build two loaders"
                    )
                if count == 1 and self._is_in_step:  # A look at one batch is no loop.
                    self._loops += 1
                    agreement.require_one_start(self._name, self._loops, start)
                if (step := self._next_step()) is None:
                    self._next_epoch()
                    return
                self._position, self._was_restored = step.position, False
                yield step.batch
        except GeneratorExit:  # As under zip(), which never asks beyond the last batch.
            if number == self._iterators and self._position.ended and not self._was_restored:
                self._next_epoch()
            raise

    def _next_step(self) -> Step | None:
        if self._position.ended:
            return None
        try:
            self._steps = self._steps or self._start()
            return next(self._steps, None)
        except BaseException:
            self._stop()
            raise

    def _start(self) -> Iterator[Step]:
        """The rest of the epoch. It outlives a `break`, and must not refer to the loader."""
        pool = self._pool = self._pool or self._start_pool()
        if isinstance(self._source, Indexed):
            steps = self._source.steps(pool, self._position, self.seed)
            if not (is_private := self._source.order.is_private):
                agreement.require_one_dataset(self._name, self.dataset, self._samples())
        else:
            workers, private_to = self._source.open(pool, self._position)
            steps = self._source.steps(pool, self._position, workers, private_to)
            is_private = private_to > 0
        if is_private and self.even and peers.place()[1] > 1:
            steps = _until_a_rank_runs_out(steps)
        return self._pinner.pinned(steps) if self.pin_memory else steps

    def _start_pool(self) -> Pool | InProcess:
        collates_lists = self.batch_sampler is not None
        common = (self.dataset, self.collate_fn, self.worker_init_fn, collates_lists, self.seed)
        work = (
            Fetching(*common, self.epoch, peers.place()[0], replaces=self.even)
            if isinstance(self._source, Indexed)
            else Reading(*common, self.epoch, None, max_bad=self.max_bad)
        )
        if not self.num_workers:
            return InProcess(work)
        return Pool(
            work,
            self.num_workers,
            context=self.multiprocessing_context,
            timeout=self.timeout,
            warn_once=self._warn_once,
        )

    def _next_epoch(self) -> None:
        self._position, self._was_restored, self._steps = Position(self.epoch + 1), False, None
        if not self.persistent_workers:
            self._stop()

    def _stop(self) -> None:
        pool, self._pool, self._steps = self._pool, None, None
        if pool:
            pool.close()

    def _samples(self) -> int | None:
        with contextlib.suppress(TypeError, NotImplementedError):
            if isinstance(self._source, Indexed):
                return len(self.dataset)  # type: ignore[arg-type]
        return None


def _until_a_rank_runs_out(steps: Iterator[Step]) -> Iterator[Step]:
    while True:
        step = next(steps, None)
        own = _NONE_LEFT if step is None else _ONE_LEFT if step.position.ended else _MORE_LEFT
        if (left := peers.least(own)) == _NONE_LEFT or step is None:
            return
        yield step._replace(position=dataclasses.replace(step.position, ended=left == _ONE_LEFT))
        if left == _ONE_LEFT:
            return


def _name_on_all_ranks(shard: bool) -> str:
    """By the line that builds it, since one rank may build loaders that the others do not."""
    caller = sys._getframe(2)
    line = f"{Path(caller.f_code.co_filename).name}:{caller.f_lineno}" + " unsharded" * (not shard)
    _built_at[line] += 1
    return f"{line}/{_built_at[line]}"


def _note_rebuilding(name: str, dataset: Any) -> None:
    line, _, count = name.rpartition("/")
    if count == "3" and _last_shuffled.get(line) == id(dataset) and peers.place()[0] == 0:
        say(
            f"{line} keeps building a loader for one dataset, and each repeats the same first "
            "epoch. Build it once, or pass seed=epoch",
            "warning",
        )
    _last_shuffled[line] = id(dataset)
