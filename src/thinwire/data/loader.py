"""`DataLoader`: torch's, with ranks, epochs, bad samples and resuming taken care of."""

import contextlib
import copy
import dataclasses
import functools
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, TypeVar

from torch.utils import data

from thinwire.basics.randomness import derive_seed
from thinwire.comm import membership
from thinwire.data import agreement
from thinwire.data.default_seed import Seed
from thinwire.data.fetching import Fetching
from thinwire.data.indexed import Indexed
from thinwire.data.ledger import Ledger
from thinwire.data.looks import is_a_look, is_a_progress_bar, is_calling, needs_a_batch
from thinwire.data.loops import Loop, Loops, Site, site_of
from thinwire.data.order import Order, generators_of, size_of
from thinwire.data.padding import padded
from thinwire.data.pinning import Pinner
from thinwire.data.position import FORMAT, Plan, Position, Step, position_in, upgraded
from thinwire.data.reading import Reading
from thinwire.data.streamed import Streamed
from thinwire.data.team import Team
from thinwire.data.workers.pool import InProcess, Pool
from thinwire.errors import UsageError, WarnOnce

T_co = TypeVar("T_co", covariant=True)

_FOR_A_LENGTH, _FOR_A_LOOP, _FOR_A_SHUFFLED_LOOP = -1, 0, 1
"""Of ranks that wait at different loaders, the one that is likelier to be training waits on."""


class DataLoader(data.DataLoader[T_co]):
    """Takes the arguments of `torch.utils.data.DataLoader`, and these.

    Args:
        max_bad: How many distinct samples may fail, over all ranks, before loading stops.
        even: Give every rank the same number of steps. With False, as for evaluation, every
            sample is given exactly once, and a bad one is left out and not replaced.
        shard: With False, this rank takes all that its dataset and sampler give.
        seed: Fixes shuffling and augmentation. By default it follows `generator`, or else
            `torch.manual_seed`, on rank 0.

    Each loop is a new epoch. Only the first after a restore continues one.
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
        self.max_bad, self.even, self._shard = int(max_bad), even, shard
        self._seed = Seed(seed, self.generator)
        self._has_given_seed = seed is not None
        is_iterable, prefetch = isinstance(dataset, data.IterableDataset), self.prefetch_factor or 0
        order = None if is_iterable else Order(self, shuffle=bool(shuffle), even=even, shard=shard)
        self._order, self._is_shuffled = order, order is not None and not order.is_sequential
        self._team = Team.at_caller(
            f"{self._is_shuffled:d}{bool(even):d}{bool(shard):d}",
            is_own=not shard or (order is not None and order.is_private),
        )
        outcome = "replaced" if even and not is_iterable else "left out"
        self._ledger = Ledger(self._team.name, self.max_bad, f"a bad sample is {outcome}")
        is_sized = hasattr(dataset, "__len__")
        self._source = (
            Streamed(self._ledger, batch_size or 1, even, self.drop_last, prefetch, is_sized)
            if order is None
            else Indexed(order, self._ledger, prefetch)
        )
        self._loops, self._looks, self._restores = Loops(), 0, 0
        self._format_1_epoch: int | None = None
        self._guessed_length: int | None = None
        self._length_sought_at: object = None
        self._steps: Iterator[Step] | None = None
        self._pool: Pool | InProcess | None = None
        self._pinner, self._warn_once = Pinner(), WarnOnce()

    @property
    def epoch(self) -> int:
        """The one under way, or about to start. It counts from 0."""
        return self._loops.position.epoch if self._carries_on else self._loops.epoch

    @property
    def seed(self) -> int:
        return self._seed.get()

    @seed.setter
    def seed(self, value: int) -> None:
        self._seed.fix(value)

    def __len__(self) -> int:
        """This rank's steps in a whole epoch."""
        team, order = self._team, self._order
        if order is None:
            assert isinstance(self._source, Streamed)
            share = self._source.share(team.is_own or team.is_alone)
            return share.steps(len(self.dataset))  # type: ignore[arg-type]
        items = len(order)
        if self._is_unmet and not order.is_distributed:
            self._settle_length(order, items, for_a_bar=is_a_progress_bar(sys._getframe(1)))
        if team.is_own and self.even:
            items = max([items, *(each["items"] or 0 for each in team.offers)])
        return order.share(team.is_own or team.is_alone).steps(items)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        caller = sys._getframe(1)
        if is_a_look(caller) and not self._carries_on:
            return self._look()
        loops, site = self._loops, site_of(caller)
        if loops.current and not self._carries_on:
            self._leave(loops.current, site, caller)
        if is_calling(caller, "cycle") and not self._carries_on:
            return self._cycled(loops.begin(site))
        if loops.position.ended and loops.is_restored and is_calling(caller, "iter"):
            return self._ending(caller.f_code)
        if loops.position.ended:
            is_owed_its_end = loops.is_restored
            self._next_epoch()
            if is_owed_its_end:  # It counts at once, since zip() may never ask for a batch.
                return iter(())
        return self._batches(loops.begin(site))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch given, as plain values."""
        position = self._loops.to_data()
        return {
            "format": FORMAT,
            **position,
            "seed": self.seed,
            "samples": self._samples(),
            "bad": self._ledger.to_data(),
            "looks": self._looks,
            "sampler": None if self._order is None else self._order.to_data(position["epoch"]),
            "format_1_epoch": self._format_1_epoch,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        state = upgraded(state)
        position, bad, sampler = position_in(state), state["bad"], state["sampler"]
        if state["samples"] != self._samples():
            change = f"the dataset had {state['samples']} samples and now has {self._samples()}"
            position, bad = position.rewound(change), []
            sampler = generators_of(sampler)
        self._stop()
        self._loops.restore(position, state)
        self._looks, self._restores = state["looks"], self._restores + 1
        self._format_1_epoch = state["format_1_epoch"]
        self._seed.fix(state["seed"])
        self._ledger.load(bad)
        if self._order is not None:
            self._order.load(sampler)

    def __getstate__(self) -> dict[str, Any]:
        """A copy counts its own epochs, and finds out for itself which ranks use it."""
        team = dataclasses.replace(self._team, offers=[], is_alone=False)
        loops = dataclasses.replace(self._loops, current=copy.copy(self._loops.current))
        own = {"_team": team, "_loops": loops, "_seed": copy.copy(self._seed)}
        return vars(self) | own | {"_steps": None, "_pool": None}

    def _list_bad_samples_in(self, folder: Path) -> None:
        self._ledger.list_in(folder)

    def _resharded(self, states: Iterator[Mapping[str, Any]], ranks: int) -> dict[str, Any]:
        """The state for any rank of a job of another size."""
        first, *others = map(upgraded, states)
        bad = [entry for state in (first, *others) for entry in state["bad"]]
        # What a sampler keeps of its rank's share would be wrong on any other rank.
        is_own = self._team.is_own or first["private_to"]
        sampler = generators_of(first["sampler"]) if is_own else first["sampler"]
        return first | {"bad": bad, "sampler": sampler}

    @property
    def _carries_on(self) -> bool:
        """A sampler that is an iterator goes on where the last loop left it, as under torch."""
        return self._order is not None and self._order.is_iterator

    @property
    def _follows_format_1(self) -> bool:
        return self._format_1_epoch is not None

    @property
    def _is_unmet(self) -> bool:
        return (
            membership.current().size > 1 and (self._shard or self.even) and not self._team.offers
        )

    def _settle_length(self, order: Order, items: int, *, for_a_bar: bool) -> None:
        """What the other ranks hold decides it, and a schedule may be built on the answer."""
        team, loop = self._team, self._loops.current
        is_looping = loop is not None and not loop.is_left
        moment = self.epoch, is_looping, for_a_bar, team.is_alone
        if moment == self._length_sought_at or (is_looping and self._loops.steps > 1):
            return
        was_alone = team.is_alone
        self._meet(items, _FOR_A_LENGTH)
        if team.offers:
            self._stop()
        elif not (was_alone or is_looping or for_a_bar):  # One rank may only want to print it.
            team.is_alone = False
            self._guessed_length = order.share(team.is_own).steps(items)
        self._length_sought_at = self.epoch, is_looping, for_a_bar, team.is_alone

    def _batches(self, loop: Loop) -> Iterator[Any]:
        loops = self._loops
        try:
            while True:
                if loop is not self._loops.current:
                    raise UsageError(
                        "another loop over this loader has begun, and a loader has one position. "
                        "For loops inside or beside each other, build two loaders"
                    )
                if (step := self._next_step()) is None:
                    self._next_epoch()
                    return
                loops.advance(step.position)
                if loops.steps == self._guessed_length and loops.steps < len(self):
                    raise UsageError(
                        f"len(loader) was {loops.steps} before it was known that rank "
                        f"{membership.current().rank} reads all of this dataset, and is "
                        f"{len(self)}. Pass shard=False, and for a loader that one rank uses, "
                        "even=False"
                    )
                yield step.batch
        finally:
            loop.is_left = True
            if loop is self._loops.current and not self._carries_on:
                self._rest()

    def _cycled(self, loop: Loop) -> Iterator[Any]:
        """`itertools.cycle` would repeat the rest of a restored epoch for ever, and no more."""
        loops, reason = self._loops, "cycle() repeats only the batches that it has been given"
        if loop is loops.current and loops.is_restored:
            loops.position = dataclasses.replace(loops.position, ended=False).rewound(reason)
            loops.steps = 0
        yield from self._batches(loop)

    def _ending(self, opener: CodeType) -> Iterator[Any]:
        """A run saved at its last batch has yet to do whatever follows the loop."""
        if sys._getframe(1).f_code is opener and needs_a_batch(sys._getframe(1)):
            yield from self._look()
        if self._loops.position.ended and self._loops.is_restored:
            self._next_epoch()

    def _look(self) -> Iterator[Any]:
        """The first batch of an order of its own. It counts for nothing, and waits for no rank."""
        self._looks += 1
        team, seed = self._team, derive_seed(self.seed, "look", self._looks)
        # One batch that holds the whole dataset is a way to load it, maybe on one rank only.
        is_whole = self._order is None or 0 < (self._samples() or 0) <= (self.batch_size or 0)
        is_own = team.is_own or team.is_alone or (is_whole and not team.offers)
        plan = Plan(seed, Position(self.epoch), is_own, key=None)
        is_lent = self.persistent_workers and not self._steps
        pool = self._running_pool() if is_lent else self._start_pool()
        with contextlib.nullcontext() if is_lent else contextlib.closing(pool):
            step = self._source.first(pool, plan)
        steps = iter([step] if step else [])
        yield from (each.batch for each in self._pinned(steps))

    def _leave(self, loop: Loop, following: Site, caller: FrameType) -> None:
        """Deal with a loop that has not run to its end."""
        self._rest()
        # Under zip(), the rest of a restored epoch is empty if a shorter loader had ended it.
        is_empty_rest = loop.was_restored and loop.start.done and following == loop.site
        if self._loops.is_trial(following) and not (is_empty_rest and is_calling(caller, "zip")):
            self._loops.take_back()
            if loop.given and self._order is not None:
                self._order.rewind()
            return
        if is_cut := not self._loops.position.ended:
            if self._order is not None:
                self._order.note_cut()
            if key := self._key():
                agreement.note_cut(key, loop.given)
        self._loops.next_epoch(is_cut=is_cut)

    def _next_step(self) -> Step | None:
        if self._loops.position.ended and not self._steps:
            return None
        try:
            self._steps = self._steps or self._start()
            return next(self._steps, None)
        except BaseException:
            self._stop()
            raise

    def _start(self) -> Iterator[Step]:
        """The rest of the epoch. It must not refer to the loader, which holds it."""
        self._seed.fix(self.seed)
        team, order = self._team, self._order
        is_distributed = order is not None and order.is_distributed
        if self._is_unmet:
            items = None if order is None else order.known_length()
            self._meet(items, _FOR_A_SHUFFLED_LOOP if self._is_shuffled else _FOR_A_LOOP)
            if team.is_alone and not is_distributed:
                team.note_alone()
        start, key = self._loops.position, self._key()
        is_own = team.is_own or (team.is_alone and not is_distributed)
        if start.done and start.epoch == self._format_1_epoch and not start.private_to:
            # That format dealt out even shards of the ranks' own, and its epoch ends as it began.
            is_own, key = (False, None) if is_own and self._shard else (is_own, key)
        is_padded, follows = bool(key and is_own and self.even), self._follows_format_1
        plan, pool = Plan(self.seed, start, is_own, key, is_padded, follows), self._running_pool()
        steps = self._pinned(self._source.steps(pool, plan))
        if key and is_padded:
            whole = plan._replace(start=Position(start.epoch))
            steps = padded(steps, functools.partial(self._source.again, pool, whole), key, start)
        if key and not is_distributed:
            is_in_step = self.even or (self._is_shuffled and not is_own)
            steps = agreement.attended(
                steps, key, start, is_dealt=not is_own, is_in_step=is_in_step
            )
        return steps

    def _meet(self, items: int | None, priority: int) -> None:
        """Take rank 0's seed, and learn whether the ranks hold the same data."""
        loops, position = self._loops, self._loops.position
        is_resumed = bool(self._restores and (position.epoch or position.done))
        offer = {
            "seed": self.seed,
            "epoch": position.epoch,
            "is_resumed": is_resumed,
            "samples": self._samples(),
            "subset": agreement.subset_of(self.dataset),
            "items": items,
        }
        if (meeting := self._team.meet(offer, priority)) is None:
            return
        first = meeting.offers[0]
        if self._shard and not is_resumed and not self._has_given_seed:
            self._stop()  # A look may have started workers, with this rank's own seed.
            self._seed.fix(first["seed"])
        if not any(each["is_resumed"] for each in meeting.offers):  # Some may have looped alone.
            loops.position = Position(max(each["epoch"] for each in meeting.offers))
            if loops.current:
                loops.current.start = loops.position
        seed, follows = self.seed if self._has_given_seed else first["seed"], self._follows_format_1
        plan = Plan(seed, Position(first["epoch"]), False, None, follows_format_1=follows)
        self._team.compare(meeting, self._source, self._running_pool, plan)
        self._ledger.rename(self._team.name)

    def _key(self) -> str | None:
        team, epoch = self._team, self._loops.position.epoch
        is_joint = team.offers and membership.current().size > 1
        return f"{team.name}/{self._restores}/{epoch}" if is_joint else None

    def _pinned(self, steps: Iterator[Step]) -> Iterator[Step]:
        return self._pinner.pinned(steps) if self.pin_memory else steps

    def _running_pool(self) -> Pool | InProcess:
        self._pool = self._pool or self._start_pool()
        return self._pool

    def _start_pool(self) -> Pool | InProcess:
        collates_lists = self.batch_sampler is not None
        common = (self.dataset, self.collate_fn, self.worker_init_fn, collates_lists, self.seed)
        work = (
            Fetching(*common, self.epoch, membership.current().rank, replaces=self.even)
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
        self._loops.next_epoch(is_cut=False)
        self._rest()

    def _rest(self) -> None:
        self._steps = None
        if not self.persistent_workers:
            self._stop()

    def _stop(self) -> None:
        pool, self._pool, self._steps = self._pool, None, None
        if pool:
            pool.close()

    def _samples(self) -> int | None:
        return None if self._order is None else size_of(self.dataset)
