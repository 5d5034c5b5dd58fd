"""Deep Gradient Compression: top-k of locally accumulated momentum."""

from collections.abc import Callable
from dataclasses import replace

import torch

from thinwire.codecs import KernelCodec, Largest
from thinwire.comm.costs import Collective
from thinwire.kernels import Momentum
from thinwire.kernels.interface import Factor
from thinwire.sync.context import Context
from thinwire.sync.params import Key, ParamState
from thinwire.sync.reducers.codec import CodecReducer
from thinwire.sync.strategy import Step

_WARMUP_STAGES = 5


class DgcReducer(CodecReducer):
    """Momentum for matrices moves from the optimizer to before selection. Vectors keep theirs."""

    def __init__(
        self,
        context: Context,
        density: float,
        momentum: Callable[[ParamState], Momentum | None],
        *,
        vectors: KernelCodec,
        warmup_steps: int,
        clip: float | None,
        collective: Collective | None,
    ) -> None:
        super().__init__(
            context,
            Largest(density),
            vectors=vectors,
            momentum=momentum,
            collective=collective,
            may_encode_twice=True,
        )
        self.traits = replace(self.traits, clip=clip, follows_steps=warmup_steps > 0)
        self._density, self._warmup_steps = density, warmup_steps
        for param in context.params:
            if not param.is_vector:
                param.keep(Key.VELOCITY)

    def begin(self, step: Step) -> None:
        density = self._density
        if step.index < self._warmup_steps:
            stage = step.index * _WARMUP_STAGES // self._warmup_steps
            density **= (stage + 1) / (_WARMUP_STAGES + 1)
        if self.codec != Largest(density):
            self.use(Largest(density))


def momentum_of(
    param: ParamState, rate: float, *, nesterov: bool, masking: bool
) -> Momentum | None:
    """With u ← m u + g, the residual gains the new u; under Nesterov, g + m × the new u."""
    if param.idle:
        return None
    decay: Factor = rate
    carry: Factor = rate * rate if nesterov else rate
    boost = 1 + rate if nesterov else 1.0
    if param.carried is not None:
        # Momentum advances once for each optimizer step, however many passes feed it. Zeros
        # mean that a step was skipped and the gradients cleared, so a new one has begun.
        same_step = param.carried.any()
        decay, carry = torch.where(same_step, 1.0, decay), torch.where(same_step, 0.0, carry)
    velocity = param.flat(Key.VELOCITY)
    return Momentum(velocity=velocity, decay=decay, carry=carry, boost=boost, masking=masking)
