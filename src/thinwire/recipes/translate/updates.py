"""The batches of each update. Every rank knows them all, and so their tokens, without asking."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import thinwire
from thinwire.recipes.loading import Epochs
from thinwire.recipes.translate.options import TranslationTraining


class _Loader(thinwire.DataLoader[Any]):
    is_reset = False

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.is_reset:
            return
        # The order is the same however it is divided, so the epoch need not start again.
        super().load_state_dict({**state, "private_to": 0 if self.even else dist.get_world_size()})


class Updates(Epochs):
    """Every rank draws the whole update, unless the ranks may change.

    Only a loader that divides its samples can follow such a change. It then says how far each
    update reaches, in an order that every rank draws for itself.
    """

    loader: _Loader

    def __init__(self, batches: int, job: thinwire.Job, options: TranslationTraining) -> None:
        divides, sizes = options.keep_going, options.batches_per_update
        if divides and len(sizes) > 1:
            raise thinwire.UsageError("with --keep-going, --update-freq takes only one number")
        size = math.gcd(*sizes) * (1 if divides else job.world_size)
        loader = _Loader(
            range(batches),
            size,
            True,
            drop_last=options.skip_remainder_batch,
            seed=options.seed,
            shard=divides,
            even=divides,
        )
        self._curriculum = options.curriculum
        super().__init__(loader, job, sizes, "batches")

    def reset(self) -> None:
        """To the start of the first epoch, whatever a checkpoint then says."""
        start = {"epoch": 0, "done": {}, "ended": False, "steps": 0}
        self.loader.load_state_dict(self.loader.state_dict() | start)
        self.loader.is_reset = True

    def __iter__(self) -> Iterator[Tensor]:
        return self._drawn() if len(self._sizes) == 1 else self._joined(self._drawn())

    def _joined(self, draws: Iterator[Tensor]) -> Iterator[Tensor]:
        """A loader's size is fixed, so where an update's is not, it takes several draws."""
        held: list[Tensor] = []
        for drawn in draws:
            held.append(drawn)
            # A remainder that is skipped goes with the last update, which must end the epoch.
            precedes_skip = self.loader.drop_last and self._samples - self._taken() < self.per_step
            is_full = sum(map(len, held)) >= self.per_step and not precedes_skip
            if is_full or self.finished > self.loader.epoch:
                yield torch.cat(held)[: self.per_step]
                held = []

    def _drawn(self) -> Iterator[Tensor]:
        is_sorted = self.finished < self._curriculum
        if not (self.loader.even or is_sorted):
            yield from self.loader
            return
        order, start = torch.arange(self._samples) if is_sorted else self._order(), self._taken()
        for _ in self.loader:
            yield order[start : self._taken()]
            start = self._taken()  # A step that has not counted is given back by now.

    def _taken(self) -> int:
        return sum(self.loader.state_dict()["done"].values())

    def _order(self) -> Tensor:
        count, seed = self._samples, self.loader.seed
        whole = thinwire.DataLoader[Any](
            range(count), count, True, seed=seed, shard=False, even=False
        )
        whole.load_state_dict({**whole.state_dict(), "epoch": self.loader.epoch})
        (order,) = whole
        return order
