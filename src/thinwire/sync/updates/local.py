"""What all of these methods share: silent backward passes, and an ear for optimizers' steps."""

import math
from collections.abc import Mapping

import torch.distributed as dist
from torch import Tensor

from thinwire.errors import UsageError
from thinwire.sync import torch_internals
from thinwire.sync.exchange import Exchange, Site, Step
from thinwire.sync.pipeline import Stages, Until
from thinwire.sync.scalers import scaler_in_use
from thinwire.sync.slots import Bucket, Slot
from thinwire.sync.stepping import StepListener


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


class Local(Exchange, StepListener):
    keeps_gradients_local = True

    def __init__(self, site: Site, name: str) -> None:
        super().__init__(site)
        self.name = name
        self.follows_steps = True
        self._is_scaled = False
        self._unstepped: set[Slot] = set()
        """Parameters that no optimizer has stepped since the last synchronised backward pass."""
        self._refuse_obstacles()
        held = {slot for _, _, slot in site.memberships()}
        if (strays := [s for s in site.slots if s not in held]) and not site.training.discovered:
            raise UsageError(
                f"{name} acts at the optimizer's step, and knows no optimizer that holds "
                f"{strays[0].name}. Pass all of them, as in compress(model, {name!r}, "
                "optimizer=optimizer), and set requires_grad=False on what is not trained"
            )
        self.listen()

    def begin(self, step: Step) -> None:
        self._refuse_obstacles()
        scaler = scaler_in_use()
        self._is_scaled = isinstance(step.loss_scale, Tensor) or bool(
            scaler and scaler.is_enabled()
        )

    def run(self, bucket: Bucket, step: Step) -> Stages:
        yield from ()

    def end(self, buckets: list[Bucket], step: Step) -> Stages:
        """Show one rank's overflow to all, so that all skip the step or none does."""
        filled = [bucket for bucket in buckets if bucket.grads]
        if not (
            filled and self.keeps_gradients_local and (self._is_scaled or self._step_will_wait())
        ):
            return
        sums = torch_internals.norms([bucket.buffer for bucket in filled], 1)
        overflowed = (~sums.isfinite().all()).int().view(1)
        yield from self.site.channel.reduce(overflowed, dist.ReduceOp.MAX, Until.LAST_BUCKET)
        firsts = [grad[:1] for bucket in filled for grad in bucket.grads.values()]
        alarm = firsts[0].new_zeros(1).masked_fill_(overflowed.bool(), math.nan)
        # Given one tensor for all, torch would read it back as a number.
        torch_internals.for_each("add_", firsts, [alarm] * len(firsts))

    def deliver(self, bucket: Bucket, step: Step) -> None:
        for slot in bucket.grads:
            slot.absent = slot.idle = False  # What this method sends is never thrown away.
            if self.keeps_gradients_local:
                self._unstepped.add(slot)

    def _step_will_wait(self) -> bool:
        """Whether the coming step waits for other ranks, and so would hang if one skipped it."""
        return True

    def _refuse_obstacles(self) -> None:
        if problem := obstacle(self.site):
            raise UsageError(f"{self.name} {problem}; use a method for gradients, such as int4")


def through(exchange: Exchange, tensors: Mapping[Slot, Tensor]) -> Stages:
    """Exchange flat float32 tensors in place, as if they were gradients."""
    nothing = next(iter(tensors.values())).new_empty(0)
    return exchange.run(Bucket(nothing, dict(tensors)), Step(0, 1.0))
