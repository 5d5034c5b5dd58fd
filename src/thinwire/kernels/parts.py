"""Small kernels, from which codecs without a fused one are composed.

`values` and `out` are flat, finite float32, and every `add_*` adds to `out`. Marks and codes are
bytes, as `layout.packed_size` describes.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

Factor = Tensor | float
"""A scalar. It is a tensor where reading it would wait on the device, as with a loss scale."""


class Survey(NamedTuple):
    """Scalars in float64, where no square overflows."""

    low_sum: Tensor
    low_count: Tensor
    high_sum: Tensor
    high_count: Tensor
    squares: Tensor
    peak: Tensor

    def means(self) -> Tensor:
        """Of the high entries and of the low ones, or 0 where there are none."""
        highs, lows = self.high_count.clamp(min=1), self.low_count.clamp(min=1)
        return torch.stack([self.high_sum / highs, self.low_sum / lows])


class Marks(Protocol):
    """An entry is low if it is below `low`, and high if it is `high` or more."""

    def survey(self, values: Tensor, low: Factor, high: Factor) -> Survey: ...

    def mark(self, values: Tensor, low: Factor, high: Factor, marks: Tensor) -> Tensor:
        """Mark the low and high entries, and return how many they are."""

    def list_marks(self, marks: Tensor, ends: Tensor, offsets: Tensor) -> None:
        """Write their positions as `layout.sparse_fields` has them."""

    def mark_listed(self, ends: Tensor, offsets: Tensor, marks: Tensor) -> None:
        """The way back, into zeroed marks."""

    def add_by_mark(self, marks: Tensor, levels: Tensor, out: Tensor) -> None:
        """The second level where there is a mark, and the first elsewhere."""

    def take_marked(self, marks: Tensor, values: Tensor, taken: Tensor) -> None:
        """Move the marked entries out, in order, and leave zeros."""

    def add_marked(self, marks: Tensor, taken: Tensor, out: Tensor, weight: Factor) -> None: ...

    def take_random(self, values: Tensor, taken: Tensor, seed: int) -> None:
        """Move out the entries at `reference.random_positions`, and leave zeros."""

    def add_random(self, taken: Tensor, out: Tensor, weight: Factor, seed: int) -> None: ...


class Codes(Protocol):
    """With a seed, rounding picks one of the two neighbours so as to be right on average."""

    def block_norms(self, values: Tensor, block: int) -> Tensor:
        """In float64."""

    def round_to_levels(
        self, values: Tensor, units: Tensor, block: int, top: int, seed: int, codes: Tensor
    ) -> None:
        """To at most `top` of its block's unit, either way. `block` is a multiple of a group."""

    def add_levels(
        self, codes: Tensor, units: Tensor, block: int, top: int, out: Tensor
    ) -> None: ...

    def round_to_powers(self, values: Tensor, seed: int, codes: Tensor) -> None: ...

    def round_to_decades(self, values: Tensor, factor: Factor, codes: Tensor) -> None:
        """The code in `layout.decades` that is nearest to `factor` times each entry."""

    def sort_into_bins(self, values: Tensor, edges: Tensor, bits: int, codes: Tensor) -> Tensor:
        """Code each entry by how many of the 2**bits - 1 edges it reaches. Return bins' means."""

    def add_from_table(self, codes: Tensor, bits: int, table: Tensor, out: Tensor) -> None:
        """`table` has 2**bits entries."""

    def take_tiers(self, values: Tensor, bound: float, tiers: Tensor, stream: Tensor) -> int:
        """Write each entry's 2-bit tier and its 0, 1, 2 or 4 bytes, and leave the rounding error.

        Return how many bytes that was.
        """

    def add_tiers(
        self, tiers: Tensor, stream: Tensor, bound: float, out: Tensor, weight: Factor
    ) -> None: ...
