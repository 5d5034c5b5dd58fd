"""Codecs that round at random, so as to be right on average."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from thinwire.codecs.composed import Composed, split
from thinwire.kernels import Factor, Kernels, layout

_LARGEST_UNIT = 2.0**126
"""Its reciprocal is still a normal float32."""

_CLIP_DEVIATIONS = 2.5

_NO_SPREAD = 1e-8
"""A variance below this share of the mean square is rounding error."""


@dataclass(frozen=True, kw_only=True)
class _Levels(Composed):
    """Each entry becomes a whole number of its block's unit, from -top to top."""

    top: int = 1
    block: int = 0
    """0 means the whole tensor."""

    @abstractmethod
    def units(self, kernels: Kernels, values: Tensor) -> Tensor: ...

    def message_size(self, numel: int) -> int:
        codes = layout.packed_size(numel, layout.level_bits(self.top))
        return 4 * self._blocks(numel) + codes

    def write(self, kernels: Kernels, values: Tensor, message: Tensor) -> None:
        units, codes = split(message, self._blocks(len(values)))
        units.copy_(self.units(kernels, values).clamp(layout.SMALLEST_SCALE, _LARGEST_UNIT))
        block = self.block_of(len(values))
        kernels.round_to_levels(values, units, block, self.top, self.own_seed, codes)

    def add(self, kernels: Kernels, message: Tensor, out: Tensor, weight: Factor) -> None:
        units, codes = split(message, self._blocks(len(out)))
        kernels.add_levels(codes, units * weight, self.block_of(len(out)), self.top, out)

    def block_of(self, numel: int) -> int:
        return min(self.block or numel, numel)

    def _blocks(self, numel: int) -> int:
        return layout.ceil_div(numel, self.block_of(numel))


class NormLevels(_Levels):
    """The top level is the block's Euclidean norm."""

    def variance(self, numel: int) -> float:
        block = self.block_of(numel)
        return min(block / (2 * self.top) ** 2, math.sqrt(block) / self.top)

    def units(self, kernels: Kernels, values: Tensor) -> Tensor:
        return kernels.block_norms(values, self.block_of(len(values))) / self.top


@dataclass(frozen=True, kw_only=True)
class Ternary(_Levels):
    """The one level is the tensor's peak, after clipping to 2.5 standard deviations."""

    clips: bool = True

    def for_sums(self) -> Self:
        return replace(self, clips=False)

    def variance(self, numel: int) -> float:
        return 1.5625  # That of the level, which is at most (2.5 deviations / 2) squared.

    def units(self, kernels: Kernels, values: Tensor) -> Tensor:
        survey = kernels.survey(values, 0.0, 0.0)
        if not self.clips:
            return survey.peak
        mean_square = survey.squares / len(values)
        variance = mean_square - ((survey.low_sum + survey.high_sum) / len(values)).square()
        clipped = survey.peak.minimum(_CLIP_DEVIATIONS * variance.sqrt())
        # Clipping would erase a constant tensor.
        return torch.where(variance > _NO_SPREAD * mean_square, clipped, survey.peak)


class Powers(Composed):
    """Each entry becomes a power of two, in a byte."""

    def variance(self, numel: int) -> float:
        return 1 / 8

    def message_size(self, numel: int) -> int:
        return layout.packed_size(numel, 8)

    def write(self, kernels: Kernels, values: Tensor, message: Tensor) -> None:
        kernels.round_to_powers(values, self.own_seed, message)

    def add(self, kernels: Kernels, message: Tensor, out: Tensor, weight: Factor) -> None:
        kernels.add_from_table(message, 8, layout.powers(out.device) * weight, out)
