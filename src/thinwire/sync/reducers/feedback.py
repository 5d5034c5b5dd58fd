"""What a rank remembers of its gradients from one step to the next."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from thinwire.kernels import Feed, Momentum
from thinwire.sync.params import Key, ParamState
from thinwire.sync.strategy import Step


@dataclass(kw_only=True)
class ErrorFeedback:
    """Error feedback: `decay * residual + gain * gradient` is encoded, and the error is kept."""

    keeps_state: ClassVar[bool] = True

    decay: float = 1.0
    gain: float = 1.0
    rate: float = 1.0
    """A further gain, by which the result is divided again."""

    @property
    def conserves(self) -> bool:
        """Whether all of each gradient is delivered in the end, and no more."""
        return type(self) is ErrorFeedback and self.decay == self.gain == 1

    def keep_for(self, param: ParamState) -> None:
        param.keep(Key.RESIDUAL)

    @contextmanager
    def feed(
        self, param: ParamState, grad: Tensor, step: Step, momentum: Momentum | None = None
    ) -> Iterator[Feed]:
        gain = step.gain if self.gain == self.rate == 1 else step.gain * (self.gain * self.rate)
        with param.residual() as residual:
            if self.decay != 1:
                residual.mul_(self.decay)
            yield Feed(grad=grad, residual=residual, gain=gain, momentum=momentum)


class NoFeedback(ErrorFeedback):
    """What a step does not send is lost."""

    keeps_state = False
    _spare: Tensor | None = None
    """Clearing memory that is in use costs far less than asking for more."""

    def keep_for(self, param: ParamState) -> None:
        pass

    @contextmanager
    def feed(
        self, param: ParamState, grad: Tensor, step: Step, momentum: Momentum | None = None
    ) -> Iterator[Feed]:
        spare, self._spare = self._spare, None
        if spare is None or len(spare) < param.numel:
            spare = torch.empty_like(grad, dtype=torch.float32)
        scratch = spare[: param.numel].zero_()
        yield Feed(grad=grad, residual=scratch, gain=step.gain, subtracts=False)
        self._spare = spare


class RunningMean(ErrorFeedback):
    """A momentum is encoded, and stays whole. It starts as the first gradient."""

    def keep_for(self, param: ParamState) -> None:
        param.keep(Key.MOMENTUM)

    @contextmanager
    def feed(
        self, param: ParamState, grad: Tensor, step: Step, momentum: Momentum | None = None
    ) -> Iterator[Feed]:
        gain = step.gain * (1 - self.decay if step.index else 1)
        with param.residual(Key.MOMENTUM) as mean:
            yield Feed(grad=grad, residual=mean.mul_(self.decay), gain=gain, subtracts=False)
