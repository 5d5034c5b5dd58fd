"""The schedules of the DGC paper (Lin et al., 2018)."""

import math
from dataclasses import dataclass
from typing import Literal

Augmentation = Literal["shift", "patch", "mirror"]


@dataclass(frozen=True, kw_only=True)
class Schedule:
    model: str
    epochs: int
    batch_size: int
    lr: float
    """For one batch. The peak is this times the batches in a step, over all ranks."""
    augment: tuple[Augmentation, ...]
    weight_decay: float = 1e-4
    momentum: float = 0.9
    nesterov: bool = False
    decays_norms: bool = True
    warmup_epochs: float = 5
    drops: tuple[float, ...] = ()
    """Fractions of the run at which the rate falls tenfold. Without any, it follows a cosine."""
    warms_up_density: bool = False
    image_size: int | None = None
    """None keeps the size of the data."""

    def rate(self, done: int, *, per_epoch: int, ranks: int, accumulate: int) -> float:
        """The rate climbs from one rank's share with each step, then falls with each epoch."""
        peak, warm = self.lr * ranks * accumulate, self.warmup_epochs
        if done < warm * per_epoch:
            return peak * (1 + (ranks - 1) * done / (warm * per_epoch)) / ranks
        epoch = done // per_epoch
        if self.drops:
            return peak * 0.1 ** sum(epoch >= max(round(at * self.epochs), 1) for at in self.drops)
        return peak * (1 + math.cos(math.pi * max(epoch - warm, 0) / (self.epochs - warm))) / 2


PRESETS = {
    "cifar": Schedule(
        model="resnet20",
        epochs=200,
        batch_size=128,
        lr=0.1,
        augment=("shift", "mirror"),
        warms_up_density=True,
    ),
    "imagenet": Schedule(
        model="torchvision.models:resnet50",
        epochs=90,
        batch_size=32,
        lr=0.0125,
        augment=("patch", "mirror"),
        nesterov=True,
        decays_norms=False,
        drops=(30 / 90, 60 / 90, 80 / 90),
        image_size=224,
    ),
}
