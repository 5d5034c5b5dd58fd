"""Codecs that send every entry, in fewer bits."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from thinwire.codecs.base import KernelCodec
from thinwire.kernels import Factor, Feed, Kernels, layout


@dataclass(frozen=True)
class Halves(KernelCodec):
    """Round to a 16-bit float. Values beyond its range saturate."""

    dtype: torch.dtype

    is_fused = True

    @property
    def summable_as(self) -> torch.dtype:
        return self.dtype

    def size(self, numel: int) -> int:
        return layout.halves_size(numel)

    def encode(self, kernels: Kernels, feed: Feed, payload: Tensor) -> None:
        kernels.encode_halves(feed, payload, self.dtype)

    def decode(self, kernels: Kernels, payloads: Tensor, grad: Tensor, weight: Factor) -> None:
        kernels.decode_halves(payloads, grad, weight, self.dtype)


@dataclass(frozen=True)
class Blocks(KernelCodec):
    """Round to small integers times a scale that each block of entries shares.

    At 8 and 4 bits the scale maps the block's peak to the top level. At 1 bit the levels are -1
    and 1, and the scale is the mean magnitude, which minimises the squared error.
    """

    bits: Literal[8, 4, 1]

    is_fused = True

    def size(self, numel: int) -> int:
        return layout.blocks_size(numel, self.bits)

    def encode(self, kernels: Kernels, feed: Feed, payload: Tensor) -> None:
        kernels.encode_blocks(feed, payload, self.bits)

    def decode(self, kernels: Kernels, payloads: Tensor, grad: Tensor, weight: Factor) -> None:
        kernels.decode_blocks(payloads, grad, weight, self.bits)
