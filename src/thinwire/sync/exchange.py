"""The part of a method that runs in the hook, and what it is given to work with."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from thinwire.kernels import Kernels
from thinwire.kernels.interface import Factor
from thinwire.sync.channel import Channel
from thinwire.sync.costs import Collective, Traffic, traffic_of
from thinwire.sync.pipeline import Stages
from thinwire.sync.slots import Bucket, Slot

Group = dict[str, Any]
"""One of an optimizer's `param_groups`."""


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
    ddp: DistributedDataParallel | None = None
    """A weak proxy of that wrapper. Other front ends have none."""
    beside: dist.ProcessGroup | None = None
    """The ranks that hold the other shards of the model."""

    @property
    def device(self) -> torch.device:
        return self.slots[0].param.device

    @property
    def buckets(self) -> int:
        """As many as DDP makes by default: one of 1 MiB, and the rest of 25."""
        return 1 + math.ceil((sum(slot.param.nbytes for slot in self.slots) / 2**20 - 1) / 25)

    def memberships(self) -> Iterator[tuple[Optimizer, Group, Slot]]:
        """Looked up afresh: `load_state_dict` replaces groups, and `add_param_group` adds them."""
        slots = {slot.param: slot for slot in self.slots}
        for optimizer in list(self.training.optimizers):
            for group in optimizer.param_groups:
                for param in group["params"]:
                    if param in slots:
                        yield optimizer, group, slots[param]


@dataclass(frozen=True)
class Step:
    """One synchronised backward pass."""

    index: int
    loss_scale: Factor
    """Gradients arrive and leave multiplied by this, while state and payloads are unscaled."""
    shrink: Factor = 1.0
    """The factor that local clipping applies."""

    @functools.cached_property
    def gain(self) -> Factor:
        return self.shrink / self.loss_scale


class Exchange(ABC):
    """Turns each bucket of local gradients into the same bits on every rank, as a rule."""

    collective: Collective = "all-reduce"
    sets_results_aside = False
    """If so, a result must never be fed in again as if it were a gradient.

    Only plain error feedback can take one back: momentum, votes and lost errors would compound.
    """
    sends_every_entry = False
    """If so, and finely, its residual is only a rounding error, and not a backlog of many steps."""
    runs_users_code = False
    """Such code may draw from torch's generator, so it must not run beside the script's own."""
    follows_steps = False
    """Whether ranks must agree on the step's index, as in a warm-up or a shared random choice."""
    chosen: str | None = None
    """The spec of the method in use, if this exchange chooses one itself."""
    keeps_gradients_local = False
    """If so, it exchanges something else, around the optimizer's step."""
    keeps_weights_apart = False
    """If so, ranks' weights differ, and `synced` holds those that they share."""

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

    def end(self, buckets: list[Bucket], step: Step) -> Stages:
        """Anything that must follow the last bucket's start."""
        yield from ()

    def deliver(self, bucket: Bucket, step: Step) -> None:  # noqa: B027
        """See the bucket as it goes back to DDP."""

    def traffic(self) -> Traffic:
        """What an average step is expected to send."""
        raise NotImplementedError(f"{type(self).__name__} has no cost model")

    def synced(self) -> AbstractContextManager[None]:
        return nullcontext()

    def flush(self) -> None:  # noqa: B027
        """Leave all ranks with the same weights."""

    def retire(self) -> None:  # noqa: B027
        """Make way for another exchange on the same parameters."""

    def owed(self) -> dict[Slot, Tensor]:
        """The gradients that it has yet to deliver. Its state is of no use afterwards."""
        return {slot: slot.flat("residual") for slot in self.site.slots if "residual" in slot.state}

    def expecting(
        self, progress: Mapping[str, Any], keys: Collection[str]
    ) -> AbstractContextManager[None]:
        """Give the slots room for saved tensors of these keys, unless the checks within fail."""
        return nullcontext()

    def progress(self) -> dict[str, Any]:
        """Plain values that are saved beside the slots' state, and are the same on every rank."""
        return {}

    def resume(self, progress: Mapping[str, Any]) -> None:  # noqa: B027
        """Take up saved progress. The slots' state has been loaded."""


class Uncompressed(Exchange):
    def run(self, bucket: Bucket, step: Step) -> Stages:
        with bucket.joined() as flat:
            yield from self.site.channel.average(flat.mul_(step.shrink) if self.clip else flat)

    def traffic(self) -> Traffic:
        nbytes = sum(slot.param.nbytes for slot in self.site.slots)
        return traffic_of(self.collective, nbytes, self.site.channel.size, self.site.buckets)
