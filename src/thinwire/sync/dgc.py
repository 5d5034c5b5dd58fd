"""Deep Gradient Compression: top-k of locally accumulated momentum."""

import torch
from torch import Tensor

from thinwire.codecs import Codec, Largest
from thinwire.kernels import Momentum
from thinwire.kernels.interface import Factor
from thinwire.sync.costs import Collective
from thinwire.sync.encoded import Encoded
from thinwire.sync.exchange import Site, Step
from thinwire.sync.sgd import MomentumTakeover
from thinwire.sync.slots import Bucket, Slot

_WARMUP_STAGES = 5


class MomentumCorrected(Encoded):
    """Momentum for matrices moves from the optimizer to before selection. Vectors keep theirs."""

    sets_results_aside = True

    def __init__(
        self,
        site: Site,
        codec: Largest,
        *,
        vectors: Codec,
        warmup_steps: int,
        clip: float | None,
        masking: bool,
        collective: Collective | None = None,
    ) -> None:
        super().__init__(
            site,
            codec,
            vectors=vectors,
            collective=collective,
            may_encode_twice=True,
            clip=clip,
            warmup_steps=warmup_steps,
        )
        self._density = codec.density
        self._masking = masking
        self._sgd = MomentumTakeover(site)
        for slot in site.slots:
            if not slot.is_vector:
                slot.keep("velocity")

    def begin(self, step: Step) -> None:
        self._sgd.refresh()
        for slot, buffer in self._sgd.take_buffers():
            slot.state["velocity"].add_(buffer)
        density = self._density
        if step.index < self.warmup_steps:
            stage = step.index * _WARMUP_STAGES // self.warmup_steps
            density **= (stage + 1) / (_WARMUP_STAGES + 1)
        if self.codec != Largest(density):
            self.use(Largest(density))

    def momentum(self, slot: Slot) -> Momentum | None:
        if (group := self._sgd.groups.get(slot)) is None:
            return None
        rate, nesterov = float(group["momentum"]), group["nesterov"]
        return momentum_of(slot, rate, nesterov=nesterov, masking=self._masking)

    def deliver(self, bucket: Bucket, step: Step) -> None:
        self._sgd.expect(bucket, step)

    def retire(self) -> None:
        self._sgd.retire()

    def owed(self) -> dict[Slot, Tensor]:
        """SGD will multiply a gradient by 1 / (1 - m) in the end, which these have had already."""
        owed = super().owed()
        for slot, group in self._sgd.groups.items():
            rate = float(group["momentum"])
            carry = rate * rate if group["nesterov"] else rate
            owed[slot].mul_(1 - rate).add_(slot.flat("velocity"), alpha=carry)
        return owed


def momentum_of(slot: Slot, rate: float, *, nesterov: bool, masking: bool) -> Momentum | None:
    """With u ← m u + g, the residual gains the new u; under Nesterov, g + m × the new u."""
    if slot.idle:
        return None
    decay: Factor = rate
    carry: Factor = rate * rate if nesterov else rate
    boost = 1 + rate if nesterov else 1.0
    if slot.carried is not None:
        # Momentum advances once for each optimizer step, however many passes feed it. Zeros
        # mean that a step was skipped and the gradients cleared, so a new one has begun.
        same_step = slot.carried.any()
        decay, carry = torch.where(same_step, 1.0, decay), torch.where(same_step, 0.0, carry)
    velocity = slot.flat("velocity")
    return Momentum(velocity=velocity, decay=decay, carry=carry, boost=boost, masking=masking)
