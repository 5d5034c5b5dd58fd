"""What a rank remembers of its gradients from one step to the next."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from thinwire.kernels import Feed, Momentum
from thinwire.sync.exchange import Step
from thinwire.sync.slots import Slot


@dataclass(kw_only=True)
class Memory:
    """Error feedback: `decay * residual + gain * gradient` is encoded, and the error is kept."""

    decay: float = 1.0
    gain: float = 1.0
    rate: float = 1.0
    """A further gain, by which the result is divided again."""

    @property
    def conserves(self) -> bool:
        """Whether all of each gradient is delivered in the end, and no more."""
        return type(self) is Memory and self.decay == self.gain == 1

    def keep_for(self, slot: Slot) -> None:
        slot.keep("residual")

    @contextmanager
    def feed(
        self, slot: Slot, grad: Tensor, step: Step, momentum: Momentum | None = None
    ) -> Iterator[Feed]:
        gain = step.gain if self.gain == self.rate == 1 else step.gain * (self.gain * self.rate)
        with slot.residual() as residual:
            if self.decay != 1:
                residual.mul_(self.decay)
            yield Feed(grad=grad, residual=residual, gain=gain, momentum=momentum)


class NoMemory(Memory):
    """What a step does not send is lost."""

    _spare: Tensor | None = None
    """Clearing memory that is in use costs far less than asking for more."""

    def keep_for(self, slot: Slot) -> None:
        pass

    @contextmanager
    def feed(
        self, slot: Slot, grad: Tensor, step: Step, momentum: Momentum | None = None
    ) -> Iterator[Feed]:
        spare, self._spare = self._spare, None
        if spare is None or len(spare) < slot.numel:
            spare = torch.empty_like(grad, dtype=torch.float32)
        scratch = spare[: slot.numel].zero_()
        yield Feed(grad=grad, residual=scratch, gain=step.gain, subtracts=False)
        self._spare = spare


class RunningMean(Memory):
    """A momentum is encoded, and stays whole. It starts as the first gradient."""

    def keep_for(self, slot: Slot) -> None:
        slot.keep("momentum")

    @contextmanager
    def feed(
        self, slot: Slot, grad: Tensor, step: Step, momentum: Momentum | None = None
    ) -> Iterator[Feed]:
        gain = step.gain * (1 - self.decay if step.index else 1)
        with slot.residual("momentum") as mean:
            yield Feed(grad=grad, residual=mean.mul_(self.decay), gain=gain, subtracts=False)
