"""Arithmetic that gives the reference's bits, on a GPU and in Triton's interpreter alike."""

import numpy as np
import triton
import triton.language as tl

from thinwire.kernels.interface import OVERFLOW
from thinwire.kernels.reference.bits import MULTIPLIERS

OVERFLOW_BITS = tl.constexpr(int(np.float32(OVERFLOW).view(np.int32)))
NAN_BITS = tl.constexpr(0x7FC0)
"""In bfloat16."""

_SPREAD, _MIX, _REMIX = map(tl.constexpr, MULTIPLIERS)


@triton.jit
def magnitude_bits(values: tl.tensor) -> tl.tensor:
    """Integers in the order of the magnitudes, with NaN above infinity."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def to_bfloat16(values: tl.tensor) -> tl.tensor:
    """As int16. The interpreter's own conversion does not round ties to even."""
    bits = values.to(tl.int32, bitcast=True)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return tl.where(values != values, NAN_BITS, rounded).to(tl.int16)


@triton.jit
def from_bfloat16(codes: tl.tensor) -> tl.tensor:
    return (codes.to(tl.int32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def round_to_even(values: tl.tensor) -> tl.tensor:
    """Near 1.5 * 2**23, a float32 has no bits left for a fraction."""
    return (values + 12582912.0) - 12582912.0


@triton.jit
def sum_by_halving(rows: tl.tensor, halvings: tl.constexpr) -> tl.tensor:
    """A column of row sums. Only a sum of two is the same in any order."""
    for _ in tl.static_range(halvings):
        rows = tl.sum(tl.reshape(rows, (rows.shape[0], 2, rows.shape[1] // 2)), 1)
    return rows


@triton.jit
def pack_bits(flags: tl.tensor) -> tl.tensor:
    """Each row's zeros and ones, eight to a byte from the lowest bit."""
    octets = tl.reshape(flags, (flags.shape[0], flags.shape[1] // 8, 8))
    return tl.sum(octets << tl.arange(0, 8)[None, None, :], 2).to(tl.int8)


@triton.jit
def random_bits(positions: tl.tensor, key: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    """As `reference.bits.random_bits`, of int32 positions."""
    hashes = positions * _SPREAD + key
    hashes = (hashes ^ ((hashes >> 16) & 0xFFFF)) * _MIX
    hashes = (hashes ^ ((hashes >> 13) & 0x7FFFF)) * _REMIX
    return (hashes >> (32 - bits)) & ((1 << bits) - 1)
