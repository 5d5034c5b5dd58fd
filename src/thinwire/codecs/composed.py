"""Feedback, overflow and the sum over ranks, for codecs that are composed of small kernels."""

import dataclasses
import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from thinwire.basics.randomness import derive_seed
from thinwire.codecs.base import CodecCall, KernelCodec
from thinwire.kernels import Factor, Feed, Kernels
from thinwire.kernels.reference import random_positions

_FLAG_BYTES = 4
"""A payload starts with a float32 that is NaN after an overflow, and otherwise 0."""


@dataclass(frozen=True, kw_only=True)
class Composed(KernelCodec):
    """Subclasses see only finite values, and one rank's message at a time."""

    seed: int = 0
    codec_call: CodecCall = dataclasses.field(default=CodecCall(), compare=False)

    write_subtracts: ClassVar[bool] = False
    """Whether `write` itself removes from the values what it sends."""

    @abstractmethod
    def message_size(self, numel: int) -> int:
        """Bytes in a message, or the most."""

    @abstractmethod
    def write(self, kernels: Kernels, values: Tensor, message: Tensor) -> int | None:
        """Return how many bytes were used, if that varies."""

    @abstractmethod
    def add(self, kernels: Kernels, message: Tensor, out: Tensor, weight: Factor) -> None:
        """Add what the message stands for to `out`. It may have been padded."""

    @property
    def shared_seed(self) -> int:
        return derive_seed(self.seed, self.codec_call.name, self.codec_call.step)

    @property
    def own_seed(self) -> int:
        return derive_seed(self.shared_seed, self.codec_call.rank)

    def sample(self, values: Tensor, count: int) -> Tensor:
        """For estimating quantiles: all of the values, if they are no more than `count`."""
        if len(values) <= count:
            return values
        return values[random_positions(len(values), count, self.own_seed, values.device)]

    def on(self, codec_call: CodecCall) -> Self:
        return dataclasses.replace(self, codec_call=codec_call)

    def size(self, numel: int) -> int:
        return _FLAG_BYTES + self.message_size(numel)

    def encode(self, kernels: Kernels, feed: Feed, payload: Tensor) -> Tensor | None:
        overflow, message = split(payload, 1)
        overflow.zero_().masked_fill_(~kernels.accumulate(feed), math.nan)
        used = self.write(kernels, feed.residual, message)
        if feed.subtracts and not self.write_subtracts:
            self.add(kernels, message[:used], feed.residual, -1.0)
        return None if used is None else payload[: _FLAG_BYTES + used]

    def decode(self, kernels: Kernels, payloads: Tensor, grad: Tensor, weight: Factor) -> None:
        overflows, messages = split(payloads, 1)
        self.combine(kernels, messages, grad, weight)
        grad[:1] += overflows.sum()

    def combine(self, kernels: Kernels, messages: Tensor, out: Tensor, weight: Factor) -> None:
        out.zero_()
        for message in messages:
            self.add(kernels, message, out, weight)


def split(message: Tensor, count: int, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
    """The `count` numbers at the start, and the bytes after them."""
    end = count * dtype.itemsize
    return message[..., :end].view(dtype), message[..., end:]
