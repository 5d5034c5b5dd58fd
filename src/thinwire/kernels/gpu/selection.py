"""Find the k-th largest of many 31-bit keys, a digit in each launch, without the host.

Each program takes a span of the keys, and counts how many reach each of 256 evenly spaced bounds.
The counts' totals narrow the bounds for the next launch. Integers add up the same in any order.
"""

import triton
import triton.language as tl

from thinwire.kernels.gpu.table import column

FIRST_SPAN, _SPANS = map(column, ("first_span", "spans"))

BINS = tl.constexpr(256)
CHUNK = tl.constexpr(1024)
"""Keys that a program reads at once."""
MOST_SPANS = tl.constexpr(1024)
"""For one tensor. Each program adds up the counts of all those before it."""


@triton.jit
def span_of(job: tl.tensor, span: tl.tensor, keys: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    width = tl.cdiv(keys, tl.load(job + _SPANS) * CHUNK) * CHUNK
    return span * width, tl.minimum((span + 1) * width, keys)


@triton.jit
def count_by_digit(keys: tl.tensor, floor: tl.tensor, digit: tl.tensor) -> tl.tensor:
    bins = tl.minimum(tl.maximum(keys - floor, 0) >> _shift(digit), BINS - 1)
    return tl.histogram(bins, BINS, mask=keys >= floor)


@triton.jit
def narrowed(
    totals: tl.tensor, digits: tl.tensor, wanted: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The highest bound that `wanted` keys reach, to so many digits, and the last of those."""
    floor, last = tl.full((), 0, tl.int32), tl.full((), 0, tl.int32)
    for digit in range(digits):
        reaching = tl.load(totals + digit * BINS + tl.arange(0, BINS))
        last = tl.sum((reaching >= wanted).to(tl.int32)) - 1
        floor += last << _shift(digit)
    return floor, last


@triton.jit
def before_span(counts: tl.tensor, span: tl.tensor) -> tl.tensor:
    """The sum of one bin's count over this tensor's earlier spans."""
    earlier = tl.arange(0, MOST_SPANS)
    programs = tl.program_id(0) - 1 - earlier
    return tl.sum(tl.load(counts + programs * BINS, earlier < span, other=0))


@triton.jit
def _shift(digit: tl.tensor) -> tl.tensor:
    """The last digit has only 7 bits, so the bin after it always exists."""
    return tl.maximum(23 - 8 * digit, 0)
