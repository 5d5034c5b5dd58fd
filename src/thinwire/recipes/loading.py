"""Loaders over a recipe's files."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import Dataset

import thinwire

SECONDS_FOR_A_SAMPLE = 60


def loader_of(
    samples: Dataset[Any], size: int, job: thinwire.Job, workers: int, **options: Any
) -> thinwire.DataLoader[Any]:
    """Unless `options` say otherwise, for held-out data, which is the same in every run."""
    return thinwire.DataLoader(
        samples,
        size,
        num_workers=workers,
        persistent_workers=workers > 0,
        timeout=SECONDS_FOR_A_SAMPLE if workers else 0,
        pin_memory=job.device.type == "cuda",
        **(options if options.get("shuffle") else {"seed": 0, "even": False, **options}),
    )


class Epochs:
    """Passes over the training samples, counted in steps of the ranks that the job has now."""

    def __init__(
        self, loader: thinwire.DataLoader[Any], job: thinwire.Job, sizes: Sequence[int], unit: str
    ) -> None:
        """`sizes` are each rank's samples in a step, in the first epochs. The last one holds."""
        self.loader, self._job, self._sizes, self._unit = loader, job, sizes, unit
        self._samples = len(loader.dataset)  # type: ignore[arg-type]
        self._require_a_step()

    @classmethod
    def shuffled(
        cls, samples: Any, size: int, job: thinwire.Job, unit: str, **options: Any
    ) -> "Epochs":
        """Each is without its last, short step."""
        loader = loader_of(samples, size, job, shuffle=True, drop_last=True, **options)
        return cls(loader, job, [size], unit)

    @property
    def per_step(self) -> int:
        return self._per_step_in(self.loader.epoch)

    @property
    def steps_each(self) -> int:
        return self._steps_in(self.loader.epoch)

    @property
    def finished(self) -> int:
        position = self.loader.state_dict()
        return position["epoch"] + position["ended"]

    @property
    def steps_done(self) -> int:
        position = self.loader.state_dict()
        left = 0 if position["ended"] else max(self._samples - sum(position["done"].values()), 0)
        return self.steps_until(position["epoch"] + 1) - self._steps_for(left, position["epoch"])

    def steps_until(self, epochs: int) -> int:
        listed = min(epochs, len(self._sizes))
        return sum(map(self._steps_in, range(listed))) + (epochs - listed) * self._steps_in(listed)

    def epochs_after(self, steps: int) -> float:
        whole = sum(self.steps_until(each) <= steps for each in range(1, len(self._sizes)))
        return whole + (steps - self.steps_until(whole)) / self._steps_in(whole)

    def __iter__(self) -> Iterator[Any]:
        """The rest of one epoch."""
        yield from self.loader
        self._require_a_step()  # Machines may have joined.

    def _per_step_in(self, epoch: int) -> int:
        return self._sizes[min(epoch, len(self._sizes) - 1)] * self._job.world_size

    def _steps_in(self, epoch: int) -> int:
        return self._steps_for(self._samples, epoch)

    def _steps_for(self, samples: int, epoch: int) -> int:
        whole, rest = divmod(samples, self._per_step_in(epoch))
        return whole + bool(rest and not self.loader.drop_last)

    def _require_a_step(self) -> None:
        if not all(map(self._steps_in, range(len(self._sizes)))):
            raise thinwire.UsageError(
                f"one step takes {max(self._sizes) * self._job.world_size:,} {self._unit}, but "
                f"there are only {self._samples:,}; lower --batch-size"
            )
