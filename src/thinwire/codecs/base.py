"""The contract between codecs and the code that exchanges their payloads."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from thinwire.kernels import Feed, Kernels
from thinwire.kernels.interface import Factor


class Codec(ABC):
    """Packs one flat, non-empty float32 tensor into a payload whose size is known in advance."""

    @property
    def summable_as(self) -> torch.dtype | None:
        """The type in which payloads can be averaged without decoding, if there is one."""
        return None

    @abstractmethod
    def size(self, numel: int) -> int:
        """Bytes in the payload of a tensor with `numel` entries."""

    @abstractmethod
    def encode(self, kernels: Kernels, feed: Feed, payload: Tensor) -> None:
        """Fill `payload`, and leave in `feed.residual` what it does not carry."""

    @abstractmethod
    def decode(self, kernels: Kernels, payloads: Tensor, grad: Tensor, weight: Factor) -> None:
        """Write the weighted sum of the rows to `grad`, which is zero or as `encode` left it."""
