"""The part of a method that runs in the hook, and what it is given to work with."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch.optim import Optimizer

from thinwire.kernels import Kernels
from thinwire.kernels.interface import Factor
from thinwire.sync.channel import Channel
from thinwire.sync.pipeline import Stages
from thinwire.sync.slots import Bucket, Slot

Collective = Literal["all-gather", "all-reduce", "broadcast", "all-to-all", "mixed"]


@dataclass
class Training:
    """The user's optimizers and scaler."""

    optimizers: Collection[Optimizer] = ()
    scaler: torch.amp.GradScaler | None = None
    discovered: bool = False
    """Whether they are found as an unedited script builds them, and so may appear at any step."""


@dataclass(frozen=True)
class Site:
    """One DDP model on one rank."""

    slots: list[Slot]
    channel: Channel
    kernels: Kernels
    training: Training
    cleanup: ExitStack = field(default_factory=ExitStack)
    """Closed when the DDP wrapper is collected."""


@dataclass(frozen=True)
class Step:
    """One synchronised backward pass."""

    index: int
    loss_scale: Factor
    """Gradients arrive and leave multiplied by this, while state and payloads are unscaled."""
    shrink: Factor = 1.0
    """The factor that local clipping applies."""

    @property
    def gain(self) -> Factor:
        return self.shrink / self.loss_scale


class Exchange(ABC):
    """Turns each bucket of local gradients into the same bits on every rank."""

    collective: Collective = "all-reduce"
    sets_results_aside = False
    """If so, a result must never be fed in again as if it were a gradient.

    Only plain error feedback can take one back: momentum, votes and lost errors would compound.
    """
    runs_users_code = False
    """Such code may draw from torch's generator, so it must not run beside the script's own."""
    follows_steps = False
    """Whether ranks must agree on the step's index, as in a warm-up or a shared random choice."""

    def __init__(self, site: Site, *, clip: float | None = None, warmup_steps: int = 0) -> None:
        self.site = site
        self.clip = clip
        self.warmup_steps = warmup_steps
        self.follows_steps = warmup_steps > 0

    def begin(self, step: Step) -> None:  # noqa: B027
        """Prepare for a step, before its first bucket."""

    @abstractmethod
    def run(self, bucket: Bucket, step: Step) -> Stages:
        """Overwrite the bucket with the agreed gradient."""

    def deliver(self, bucket: Bucket, step: Step) -> None:  # noqa: B027
        """See the bucket as it goes back to DDP."""


class Uncompressed(Exchange):
    def run(self, bucket: Bucket, step: Step) -> Stages:
        with bucket.joined() as flat:
            yield from self.site.channel.average(flat.mul_(step.shrink) if self.clip else flat)
