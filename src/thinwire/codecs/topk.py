"""The codec that sends only the largest entries."""

import math
from dataclasses import dataclass

from torch import Tensor

from thinwire.codecs.base import Codec
from thinwire.kernels import Feed, Kernels, layout
from thinwire.kernels.interface import Factor


@dataclass(frozen=True)
class Largest(Codec):
    """Send the largest magnitudes, as 16-bit values at 16-bit offsets."""

    density: float

    def count(self, numel: int) -> int:
        # Rounding first keeps 0.07 * 100, which is 7.000000000000001, from becoming 8.
        return max(1, math.ceil(round(self.density * numel, 6)))

    def size(self, numel: int) -> int:
        return layout.sparse_size(numel, self.count(numel))

    def encode(self, kernels: Kernels, feed: Feed, payload: Tensor) -> None:
        kernels.encode_sparse(feed, payload, self.count(feed.grad.numel()))

    def decode(self, kernels: Kernels, payloads: Tensor, grad: Tensor, weight: Factor) -> None:
        kernels.decode_sparse(payloads, grad, weight, self.count(grad.numel()))
