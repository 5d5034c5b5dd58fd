"""Each rank's share of the images, in batches."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

import thinwire
from thinwire.recipes.image.pixels import View, stored_image
from thinwire.recipes.image.splits import Split

Batch = tuple[Tensor, Tensor]
_Order = tuple[list[int], int | None]
"""A batch's images, and the epoch if they are to be augmented."""


@dataclass(frozen=True)
class Batches(Dataset[Batch | thinwire.ThinwireError]):
    split: Split
    view: View
    job: thinwire.Job
    size: int
    workers: int
    seed: int = 0

    def for_training(self, per_epoch: int) -> Iterator[Batch]:
        """Shuffled anew each epoch. The few images left over change with it."""

        def orders() -> Iterator[_Order]:
            for epoch in itertools.count():
                shuffled = np.random.default_rng([self.seed, epoch]).permutation(len(self.split))
                kept = shuffled[: per_epoch * self.job.world_size * self.size]
                for indices in kept.reshape(per_epoch, -1, self.size)[:, self.job.rank]:
                    yield indices.tolist(), epoch

        return self._load(orders())

    def for_testing(self) -> Iterator[Batch]:
        """Over all ranks, every image once."""
        everything = range(len(self.split))
        starts = everything[:: self.size][self.job.rank :: self.job.world_size]
        return self._load([(list(everything[at : at + self.size]), None) for at in starts])

    def __getitem__(self, order: _Order) -> Batch | thinwire.ThinwireError:
        indices, epoch = order
        try:
            images = [self._prepare(index, epoch) for index in indices]
        except thinwire.ThinwireError as error:
            return error  # Raised in a worker, it would arrive inside a traceback.
        return torch.stack(images), torch.from_numpy(self.split.labels[indices])

    def _prepare(self, index: int, epoch: int | None) -> Tensor:
        image = stored_image(self.split, index)
        if epoch is None:
            return self.view.for_testing(image)
        return self.view.for_training(image, np.random.default_rng([self.seed, epoch, index + 1]))

    def _load(self, orders: Iterable[_Order]) -> Iterator[Batch]:
        on_gpu = self.job.device.type == "cuda"
        for batch in DataLoader(
            self,
            batch_size=None,
            sampler=orders,
            num_workers=self.workers,
            pin_memory=on_gpu,
            multiprocessing_context="spawn" if on_gpu and self.workers else None,
            generator=torch.Generator(),  # Or it would draw from the stream that dropout uses.
        ):
            if isinstance(batch, thinwire.ThinwireError):
                raise batch
            yield batch
