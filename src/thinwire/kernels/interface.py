"""What every kernel back end provides."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from thinwire.kernels.parts import Codes, Factor, Marks

OVERFLOW = 2.0**120
"""Magnitudes from here up count as infinite, which leaves room to sum a block in float32."""


@dataclass(frozen=True, kw_only=True)
class Momentum:
    """Momentum applied before compression.

    With gradient g and velocity u, the residual gains `carry * u + boost * g`, and then u becomes
    `decay * u + g`.
    """

    velocity: Tensor
    decay: Factor
    carry: Factor
    boost: float
    masking: bool
    """Whether an entry's velocity is cleared when the entry is sent."""


@dataclass(frozen=True, kw_only=True)
class Feed:
    """One flat gradient on its way into error feedback.

    An encoder adds `gain * grad` to the residual, encodes that sum, and leaves in the residual
    what it did not send. Where the sum overflows or is NaN, state keeps its old value and the
    payload decodes to at least one NaN.
    """

    grad: Tensor
    residual: Tensor
    gain: Factor = 1.0
    momentum: Momentum | None = None
    """Sparse encoders only."""
    subtracts: bool = True
    """If not, the residual is scratch or a momentum, and need not lose what is sent."""

    def part(self, entries: slice) -> "Feed":
        momentum = self.momentum and replace(
            self.momentum, velocity=self.momentum.velocity[entries]
        )
        return replace(
            self, grad=self.grad[entries], residual=self.residual[entries], momentum=momentum
        )


class Drift(NamedTuple):
    """Flat weights of a rank that trains apart from the others."""

    own: Tensor
    shared: Tensor

    def unsent(self) -> Tensor:
        return self.own - self.shared


Hold = Callable[[AbstractContextManager[Any]], AbstractContextManager[Any]]
"""Wraps a context, so that it stays open until the kernels called within it have started."""


def at_once() -> AbstractContextManager[Hold]:
    """`together`, for a back end that finishes each call before it returns."""
    return nullcontext(lambda context: context)


class Kernels(Marks, Codes, Protocol):
    """Encoders fill one `payload` of bytes; `thinwire.kernels.layout` has the formats.

    Decoders take one row of bytes for each rank, and write the sum of `weight * row`, added in
    rank order, to `out`. Nothing here may wait on the device.
    """

    NAME: str

    @property
    def FLOATS(self) -> tuple[torch.dtype, ...]:
        """The types of gradients and of a rank's own weights that the fused kernels take.

        All else is float32, and so is the arithmetic.
        """

    def accumulate(self, feed: Feed) -> Tensor:
        """Only add to the residual. Return whether every entry was finite."""

    def together(self) -> AbstractContextManager[Hold]:
        """Calls of the fused kernels, which are those below, may wait until this ends.

        They can then share launches. None of them may touch what another writes.
        """

    def absorb(self, received: Tensor, feed: Feed) -> None:
        """Add to the residual. An overflow is left out, and puts a NaN first in the gradient."""

    def encode_halves(self, feed: Feed, payload: Tensor, dtype: torch.dtype) -> None: ...

    def decode_halves(
        self, payloads: Tensor, out: Tensor, weight: Factor, dtype: torch.dtype
    ) -> None: ...

    def encode_blocks(self, feed: Feed, payload: Tensor, bits: int) -> None: ...

    def decode_blocks(self, payloads: Tensor, out: Tensor, weight: Factor, bits: int) -> None: ...

    def encode_sparse(self, feed: Feed, payload: Tensor, count: int) -> None:
        """Send the `count` largest magnitudes, the first on a tie, and zero `feed.grad`."""

    def decode_sparse(self, payloads: Tensor, out: Tensor, weight: Factor, count: int) -> None:
        """Add into `out`, which must hold zeros, as an encoded gradient does."""

    def encode_picks(self, source: Tensor | Drift, payload: Tensor, ways: int) -> None:
        """Of values, or of what a drift has not sent: the largest in each `ways`.

        The first wins a tie. It changes nothing else. A block that overflows decodes to NaN.
        """

    def add_picks(self, payloads: Tensor, out: Tensor, weight: float, ways: int) -> None:
        """Add the weighted sum of the rows to `out`."""

    def settle_picks(
        self, drift: Drift, sent: Tensor, agreed: Tensor, weight: float, kept: float, ways: int
    ) -> None:
        """Add the weighted sum of the `agreed` rows to the shared weights.

        `sent` is this rank's row, or no row if all of its drift was used. Of what that leaves
        unsent, the share `kept` stays in its own weights.
        """
