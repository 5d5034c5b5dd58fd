"""What all of these methods share: silent backward passes, and hooks on the optimizers."""

import math
from collections.abc import Mapping
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from thinwire.errors import UsageError
from thinwire.sync import torch_internals
from thinwire.sync.exchange import Exchange, Group, Site, Step
from thinwire.sync.pipeline import Stages, Until
from thinwire.sync.scalers import follow_scalers, scaler_in_use
from thinwire.sync.slots import Bucket, Slot
from thinwire.sync.stepping import Arguments, WeakHook

_PASSES_TO_FIND_OPTIMIZERS = 4
"""A script under --compress may build one after its first backward pass."""


def obstacle(site: Site) -> str | None:
    """Why no method can act on this model's updates, if none can."""
    if site.ddp is None:
        return "works only with DistributedDataParallel"
    if torch_internals.has_joinable_ranks(site.ddp):
        return "cannot work with join(), since a rank that has joined takes no optimizer steps"
    for optimizer in list(site.training.optimizers):
        if torch_internals.exchanges_weights(optimizer):
            return f"cannot work with {type(optimizer).__name__}, which exchanges weights itself"
    return None


class Local(Exchange):
    """A parameter takes a step when its optimizer does, after a synchronised backward pass."""

    keeps_gradients_local = True

    def __init__(self, site: Site, name: str) -> None:
        super().__init__(site)
        self.name = name
        self.follows_steps = True
        self._hooked: WeakSet[Optimizer] = WeakSet()
        self._unstepped: set[Slot] = set()
        self._passes = 0
        self._look_for_optimizers(required=not site.training.discovered)
        follow_scalers()  # One that was not passed to compress() would otherwise hang the job.

    def begin(self, step: Step) -> None:
        self._passes += 1
        self._look_for_optimizers(required=self._passes == _PASSES_TO_FIND_OPTIMIZERS)

    def run(self, bucket: Bucket, step: Step) -> Stages:
        yield from ()

    def end(self, buckets: list[Bucket], step: Step) -> Stages:
        """Show one rank's overflow to all, or its GradScaler alone would skip the step."""
        scaler = scaler_in_use()
        is_scaled = isinstance(step.loss_scale, Tensor) or (scaler and scaler.is_enabled())
        filled = [bucket for bucket in buckets if bucket.grads]
        if not (is_scaled and filled and self.keeps_gradients_local):
            return
        extremes = [each.float() for bucket in filled for each in torch.aminmax(bucket.buffer)]
        overflowed = (~torch.stack(extremes).isfinite().all()).int().view(1)
        yield from self.site.channel.reduce(overflowed, dist.ReduceOp.MAX, Until.LAST_BUCKET)
        for bucket in filled:
            for grad in bucket.grads.values():
                grad[:1].masked_fill_(overflowed.bool(), math.nan)

    def deliver(self, bucket: Bucket, step: Step) -> None:
        for slot in bucket.grads:
            slot.absent = slot.idle = False  # What this method sends is never thrown away.
            if self.keeps_gradients_local:
                self._unstepped.add(slot)

    def _adopt(self, optimizer: Optimizer) -> None:
        """Check an optimizer that is new, and hook it."""
        optimizer.register_step_pre_hook(WeakHook(self._before_step))
        optimizer.register_step_post_hook(WeakHook(self._after_step))

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments | None:
        return None

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        pass

    def _take_unstepped(self, optimizer: Optimizer) -> dict[Slot, Group]:
        """In the model's order, which is the same on every rank."""
        groups = {param: group for group in optimizer.param_groups for param in group["params"]}
        slots = [s for s in self.site.slots if s in self._unstepped and s.param in groups]
        self._unstepped.difference_update(slots)
        return {slot: groups[slot.param] for slot in slots}

    def _look_for_optimizers(self, *, required: bool) -> None:
        if problem := obstacle(self.site):
            raise UsageError(f"{self.name} {problem}; use a method for gradients, such as int4")
        owners = {slot: optimizer for optimizer, _, slot in self.site.memberships()}
        strays = [slot for slot in self.site.slots if slot not in owners]
        if required and strays:
            raise UsageError(
                f"{self.name} acts at the optimizer's step, and knows no optimizer that holds "
                f"{strays[0].name}. Pass all of them, as in compress(model, {self.name!r}, "
                "optimizer=optimizer), and set requires_grad=False on what is not trained"
            )
        for optimizer in dict.fromkeys(owners.values()):
            if optimizer not in self._hooked:
                self._adopt(optimizer)
                self._hooked.add(optimizer)


def through(exchange: Exchange, tensors: Mapping[Slot, Tensor]) -> Stages:
    """Exchange flat float32 tensors in place, as if they were gradients."""
    nothing = next(iter(tensors.values())).new_empty(0)
    return exchange.run(Bucket(nothing, dict(tensors)), Step(0, 1.0))
