"""Loaders over a recipe's files."""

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
    """Shuffled passes over the training samples, each without its last, short step."""

    def __init__(
        self, samples: Any, size: int, job: thinwire.Job, unit: str, **options: Any
    ) -> None:
        self._per_step = size * job.world_size
        self.steps_each = len(samples) // self._per_step
        if not self.steps_each:
            raise thinwire.UsageError(
                f"one step takes {self._per_step:,} {unit}, but there are only {len(samples):,}; "
                "lower --batch-size"
            )
        self.loader = loader_of(samples, size, job, shuffle=True, drop_last=True, **options)

    def steps_done(self, _: int) -> int:
        position = self.loader.state_dict()
        left = max(position["samples"] - sum(position["done"].values()), 0)
        return (self.loader.epoch + 1) * self.steps_each - left // self._per_step
