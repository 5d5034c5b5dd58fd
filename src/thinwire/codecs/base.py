"""The contract between codecs and the code that exchanges their payloads."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from thinwire.kernels import Factor, Feed, Kernels


class CodecCall(NamedTuple):
    """Which gradient is being sent. Random choices follow from it, so a resume repeats them."""

    name: str = ""
    step: int = 0
    rank: int = 0
    shape: tuple[int, ...] | None = None
    strides: tuple[int, ...] = ()
    """With the shape, how the flat gradient lies in its parameter."""
    absent: bool = False
    """Whether this rank has no gradient, and sends zeros only to take part."""

    @property
    def rows(self) -> int:
        """Of the matrix that the gradient forms in memory: its first dimension, as a rule."""
        if self.shape is None or len(self.shape) < 2:
            return 1
        dimensions = zip(self.strides, self.shape, strict=True)
        return max(((stride, size) for stride, size in dimensions if size > 1), default=(1, 1))[1]


class KernelCodec(ABC):
    """Packs one flat, non-empty float32 tensor into bytes."""

    varies: ClassVar[bool] = False
    """Whether a payload's length depends on the values. Finding it out waits on the device."""
    votes: ClassVar[bool] = False
    """Whether ranks' payloads decode to their majority, and not to their sum."""
    is_fused: ClassVar[bool] = False
    """Whether it only calls a fused kernel, and so takes any gradient in `Kernels.FLOATS`."""
    is_users: ClassVar[bool] = False
    follows_steps: ClassVar[bool] = False
    """Whether decoding depends on the step, as when it repeats the sender's random choices."""

    @property
    def summable_as(self) -> torch.dtype | None:
        """The type in which payloads can be averaged without decoding, if there is one."""
        return None

    def variance(self, numel: int) -> float | None:
        """If it is right on average: the most mean squared error, over the input's squared norm."""
        return None

    def on(self, codec_call: CodecCall) -> Self:
        """The codec for one gradient in one step."""
        return self

    def for_sums(self) -> Self:
        """The codec for a sum of payloads that it has decoded."""
        return self

    @abstractmethod
    def size(self, numel: int) -> int:
        """Bytes in the payload of a tensor with `numel` entries, or the room that it may need."""

    @abstractmethod
    def encode(self, kernels: Kernels, feed: Feed, payload: Tensor) -> Tensor | None:
        """Fill the zeroed `payload`, and leave in `feed.residual` what it does not carry.

        A codec that varies gets room that is not zeroed, and returns the bytes to send.
        """

    @abstractmethod
    def decode(self, kernels: Kernels, payloads: Tensor, grad: Tensor, weight: Factor) -> None:
        """Write the weighted sum of the rows to `grad`, which is zero or as `encode` left it."""
