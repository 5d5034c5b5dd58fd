"""Codecs that send every entry, at levels that are not evenly spaced."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from thinwire.codecs.composed import Composed, split
from thinwire.kernels import Factor, Kernels, layout

_SAMPLES_A_BIN = 64


class Decades(Composed):
    """The nearest of Dettmers' 8-bit codes, times the tensor's peak."""

    def message_size(self, numel: int) -> int:
        return 4 + layout.packed_size(numel, 8)

    def write(self, kernels: Kernels, values: Tensor, message: Tensor) -> None:
        peak, codes = split(message, 1)
        least, greatest = values.aminmax()
        peak.copy_(greatest.maximum(-least))
        kernels.round_to_decades(values, 1 / peak[0].clamp(min=layout.SMALLEST_SCALE), codes)

    def add(self, kernels: Kernels, message: Tensor, out: Tensor, weight: Factor) -> None:
        peak, codes = split(message, 1)
        kernels.add_from_table(codes, 8, layout.decades(out.device) * peak * weight, out)


@dataclass(frozen=True, kw_only=True)
class Quantiles(Composed):
    """Each entry becomes the mean of its bin. A sample places the bins so that they fill alike."""

    bins: int

    @property
    def _bits(self) -> int:
        return (self.bins - 1).bit_length()

    def message_size(self, numel: int) -> int:
        return 4 * min(self.bins, numel) + layout.packed_size(numel, self._bits)

    def write(self, kernels: Kernels, values: Tensor, message: Tensor) -> None:
        means, codes = split(message, min(self.bins, len(values)))
        ordered = self.sample(values, _SAMPLES_A_BIN * self.bins).sort().values
        starts = torch.arange(1, len(means), device=values.device) * len(ordered) // len(means)
        edges = ordered[starts]
        # A value that fills whole bins, as zero may, gets one to itself.
        above = edges[1:].nextafter(torch.full_like(edges[1:], math.inf))
        edges[1:] = torch.where(edges[1:] == edges[:-1], above, edges[1:])
        edges = pad(edges, (0, 2**self._bits - len(means)), value=math.inf)
        means.copy_(kernels.sort_into_bins(values, edges, self._bits, codes)[: len(means)])

    def add(self, kernels: Kernels, message: Tensor, out: Tensor, weight: Factor) -> None:
        means, codes = split(message, min(self.bins, len(out)))
        table = pad(means * weight, (0, 2**self._bits - len(means)))
        kernels.add_from_table(codes, self._bits, table, out)


@dataclass(frozen=True, kw_only=True)
class Tiers(Composed):
    """Each entry takes 0, 1, 2 or 4 bytes, by its size, and is never off by `bound` or more."""

    bound: float

    varies = True
    write_subtracts = True

    def message_size(self, numel: int) -> int:
        return layout.packed_size(numel, 2) + 4 * numel + layout.STREAM_SLACK

    def write(self, kernels: Kernels, values: Tensor, message: Tensor) -> int:
        tiers, stream = split(message, layout.packed_size(len(values), 2), torch.uint8)
        used = kernels.take_tiers(values, self.bound, tiers, stream)
        end = layout.aligned(used + layout.STREAM_SLACK)
        stream[used:end] = 0
        return len(tiers) + end

    def add(self, kernels: Kernels, message: Tensor, out: Tensor, weight: Factor) -> None:
        tiers, stream = split(message, layout.packed_size(len(out), 2), torch.uint8)
        kernels.add_tiers(tiers, stream, self.bound, out, weight)
