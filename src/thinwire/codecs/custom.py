"""Users' own codecs."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from thinwire.basics.randomness import derive_seed
from thinwire.codecs import messages
from thinwire.codecs.composed import Composed, split
from thinwire.errors import UsageError
from thinwire.kernels import Factor, Feed, Kernels


class Codec(ABC):
    """Subclass this to add a compression method. thinwire does the feedback and the exchange.

    A codec holds settings and no state. Both methods may draw from torch's global generator:
    `decode` gets the numbers that `encode` got, and the script's own are left alone.
    """

    unbiased: ClassVar[bool] = False
    """Whether it is right on average. If so, it runs without error feedback by default."""

    @abstractmethod
    def encode(self, grad: Tensor) -> tuple[Tensor, ...]:
        """The tensors to send for a finite float32 gradient, which has its parameter's shape."""

    @abstractmethod
    def decode(self, message: tuple[Tensor, ...], shape: torch.Size) -> Tensor:
        """The gradient that one rank's message stands for."""


@dataclass(frozen=True, kw_only=True)
class UserCodec(Composed):
    """A user's codec as one of ours. Its message is the sender's rank, then its tensors."""

    codec: Codec

    is_users = True
    varies = True
    follows_steps = True
    write_subtracts = True

    def message_size(self, numel: int) -> int:
        return 4

    def write(self, kernels: Kernels, values: Tensor, message: Tensor) -> int:
        message.view(torch.int32).fill_(self.codec_call.rank)
        return len(message)

    def encode(self, kernels: Kernels, feed: Feed, payload: Tensor) -> Tensor:
        """The room holds only a header, since the size of the rest cannot be foreseen."""
        super().encode(kernels, feed, payload)
        values = self._shaped(feed.residual)
        with self._random_numbers_of(self.codec_call.rank, values.device):
            tensors = self.codec.encode(values.clone(memory_format=torch.contiguous_format))
        body = messages.to_bytes(tensors, values.device, f"{type(self.codec).__name__}.encode()")
        payload = torch.cat([payload, body])
        if feed.subtracts:
            # A fault in the codec shows in this step's result, and must not spoil later ones.
            unsent = values - self._decoded(split(payload, 1)[1], values)
            torch.where(unsent.isfinite(), unsent, values, out=values)
        return payload

    def add(self, kernels: Kernels, message: Tensor, out: Tensor, weight: Factor) -> None:
        out = self._shaped(out)
        out += self._decoded(message, out) * weight

    def _decoded(self, message: Tensor, like: Tensor) -> Tensor:
        sender, body = split(message, 1, torch.int32)
        with self._random_numbers_of(int(sender), like.device):
            grad = self.codec.decode(tuple(messages.from_bytes(body)), like.shape)
        if not isinstance(grad, Tensor) or grad.shape != like.shape:
            found = f"shape {[*grad.shape]}" if isinstance(grad, Tensor) else repr(grad)[:80]
            raise UsageError(
                f"{type(self.codec).__name__}.decode() must return a tensor of shape "
                f"{[*like.shape]} for {self.codec_call.name}, and it returned {found}"
            )
        return grad.to(like)

    def _shaped(self, flat: Tensor) -> Tensor:
        shape, strides = self.codec_call.shape, self.codec_call.strides
        return flat if shape is None else flat.as_strided(shape, strides)

    @contextmanager
    def _random_numbers_of(self, rank: int, device: torch.device) -> Iterator[None]:
        gpus = [device.index] if device.type == "cuda" else []
        sources = [torch.default_generator, *(torch.cuda.default_generators[i] for i in gpus)]
        with torch.random.fork_rng(gpus):
            for source in sources:
                source.manual_seed(derive_seed(self.shared_seed, rank))
            yield
