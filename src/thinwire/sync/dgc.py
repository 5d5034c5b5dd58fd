"""Deep Gradient Compression: top-k of locally accumulated momentum."""

from torch import Tensor

from thinwire.codecs import Codec, Largest
from thinwire.kernels import Momentum
from thinwire.sync.encoded import Encoded
from thinwire.sync.exchange import Site, Step
from thinwire.sync.pipeline import Stages
from thinwire.sync.sgd import MomentumTakeover
from thinwire.sync.slots import Bucket, Slot
from thinwire.sync.torch_internals import before_accumulation

_WARMUP_STAGES = 5


class MomentumCorrected(Encoded):
    """Momentum for matrices moves from the optimizer to before selection. Vectors keep theirs."""

    def __init__(
        self,
        site: Site,
        codec: Largest,
        *,
        vectors: Codec,
        warmup_steps: int,
        clip: float | None,
        masking: bool,
    ) -> None:
        super().__init__(site, codec, vectors=vectors, clip=clip, warmup_steps=warmup_steps)
        self._density = codec.density
        self._masking = masking
        self._sgd = MomentumTakeover(site)
        self._agreed: dict[Slot, Tensor] = {}
        self._just_exchanged = False
        for slot in site.slots:
            site.cleanup.callback(before_accumulation(slot.param, self._note_agreed).remove)
            if not slot.is_vector:
                slot.keep("velocity")

    def begin(self, step: Step) -> None:
        self._sgd.refresh()
        density = self._density
        if step.index < self.warmup_steps:
            stage = step.index * _WARMUP_STAGES // self.warmup_steps
            density **= (stage + 1) / (_WARMUP_STAGES + 1)
        if self.codec != Largest(density):
            self.use(Largest(density))

    def momentum(self, slot: Slot) -> Momentum | None:
        group = self._sgd.groups.get(slot)
        if group is None or slot.idle:
            return None
        rate = float(group["momentum"])
        boost = 1 + rate if group["nesterov"] else 1.0
        decay, carry = rate, rate * rate if group["nesterov"] else rate
        if slot in self._sgd.unstepped:
            # Momentum advances once for each optimizer step, however many passes feed it.
            decay, carry = 1.0, 0.0
        velocity = slot.flat("velocity")
        return Momentum(
            velocity=velocity, decay=decay, carry=carry, boost=boost, masking=self._masking
        )

    def run(self, bucket: Bucket, step: Step) -> Stages:
        agreed = {slot: self._agreed.pop(slot) for slot in bucket.grads if slot in self._agreed}
        for slot, earlier in agreed.items():
            bucket.grads[slot].sub_(earlier)
        yield from super().run(bucket, step)
        for slot, earlier in agreed.items():
            bucket.grads[slot].add_(earlier)
        self._sgd.expect(bucket, step)
        self._just_exchanged = True

    def _note_agreed(self) -> None:
        """As a backward pass starts, copy any result of the last one that no step has used.

        Accumulating without `no_sync` brings that result back to the hook, and it must not pass
        through momentum again.
        """
        if self._just_exchanged:
            self._just_exchanged = False
            grads = ((slot, slot.flat_grad()) for slot in self._sgd.unstepped)
            self._agreed = {slot: grad.clone() for slot, grad in grads if grad is not None}
