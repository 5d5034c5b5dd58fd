"""Codecs that send a sign for each entry, and what the two signs stand for."""

import math
from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from thinwire.codecs.composed import Composed, split
from thinwire.kernels import Factor, Kernels, layout


@dataclass(frozen=True, kw_only=True)
class _Signs(Composed):
    @abstractmethod
    def levels(self, kernels: Kernels, values: Tensor) -> Tensor:
        """For entries from zero up, and for negative ones."""

    def message_size(self, numel: int) -> int:
        return 8 + layout.packed_size(numel, 1)

    def write(self, kernels: Kernels, values: Tensor, message: Tensor) -> None:
        levels, negatives = split(message, 2)
        levels.copy_(self.levels(kernels, values))
        kernels.mark(values, 0.0, math.inf, negatives)

    def add(self, kernels: Kernels, message: Tensor, out: Tensor, weight: Factor) -> None:
        levels, negatives = split(message, 2)
        kernels.add_by_mark(negatives, levels * weight, out)


class ScaledSigns(_Signs):
    """Times the tensor's mean magnitude."""

    def levels(self, kernels: Kernels, values: Tensor) -> Tensor:
        survey = kernels.survey(values, 0.0, 0.0)
        scale = (survey.high_sum - survey.low_sum) / len(values)
        return torch.stack([scale, -scale])


class NormSigns(_Signs):
    """Times the tensor's root mean square, which keeps its norm."""

    def levels(self, kernels: Kernels, values: Tensor) -> Tensor:
        scale = (kernels.survey(values, 0.0, 0.0).squares / len(values)).sqrt()
        return torch.stack([scale, -scale])


class SignMeans(_Signs):
    """Each sign stands for the mean of the entries that have it."""

    def levels(self, kernels: Kernels, values: Tensor) -> Tensor:
        return kernels.survey(values, 0.0, 0.0).means()


@dataclass(frozen=True, kw_only=True)
class Vote(_Signs):
    """The result is the sign that most ranks sent, and 1 on a tie."""

    alternates: bool = False
    """Whether a tie gives -1 in every other step, so that ties do not add up to a drift."""

    follows_steps = True
    votes = True

    def levels(self, kernels: Kernels, values: Tensor) -> Tensor:
        vote = values.new_full((), 0 if self.codec_call.absent else 1)
        return torch.stack([vote, -vote])

    def combine(self, kernels: Kernels, messages: Tensor, out: Tensor, weight: Factor) -> None:
        # Votes count twice, so this decides only a tie.
        out.fill_(-1 if self.alternates and self.codec_call.step % 2 else 1)
        for message in messages:
            self.add(kernels, message, out, 2.0)
        out.clamp_(-1, 1)
        if isinstance(weight, Tensor) or weight != 1:
            out.mul_(weight)
