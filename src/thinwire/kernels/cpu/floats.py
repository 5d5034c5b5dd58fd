"""Floating-point formats by integer arithmetic, which needs no special instructions."""

from typing import Any

import numpy as np

from thinwire.kernels.cpu.lanes import bitmask, bits_of, from_bits, inline, to_floats, where
from thinwire.kernels.interface import OVERFLOW

Array = np.ndarray[Any, Any]

OVERFLOW_BITS = int(np.float32(OVERFLOW).view(np.int32))
NAN_BITS = 0x7FC0
"""A NaN both as bfloat16 and as float16."""
ROUNDER = 1.5 * 2**23
"""Adding this rounds a small float to an integer, and leaves that in the sum's low bits."""

_REBIAS = (127 - 15) << 23
_LARGEST_FLOAT16 = int(np.float32(65504).view(np.int32))
_SMALLEST_NORMAL_FLOAT16 = int(np.float32(2.0**-14).view(np.int32))


@inline
def zeros() -> Any:
    return where(bitmask(0), 0.0, 0.0)


@inline
def magnitude_bits(value: Any) -> Any:
    """Integers that sort as the magnitudes do, with infinity and NaN last."""
    return bits_of(value) & 0x7FFFFFFF


@inline
def to_bfloat16(value: Any) -> Any:
    bits = bits_of(value)
    return (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16


@inline
def from_bfloat16(code: Any) -> Any:
    return from_bits(code << 16)


@inline
def to_float16(lanes: Any) -> Any:
    """Round to nearest, and saturate instead of overflowing."""
    size = magnitude_bits(lanes)
    size = where(size < _LARGEST_FLOAT16, size, _LARGEST_FLOAT16)
    normal = (size - _REBIAS + 0xFFF + ((size >> 13) & 1)) >> 13
    # Floats near 0.5 are 2**-24 apart, as float16's subnormals are, so the addition rounds.
    subnormal = bits_of(from_bits(size) + 0.5) - bits_of(0.5)
    sign = (bits_of(lanes) >> 16) & 0x8000
    return where(size < _SMALLEST_NORMAL_FLOAT16, subnormal, normal) | sign


@inline
def from_float16(codes: Any) -> Any:
    size = codes & 0x7FFF
    bits = where(size < 0x400, bits_of(to_floats(size) * 2.0**-24), (size << 13) + _REBIAS)
    return from_bits(where(size < 0x7C00, bits, NAN_BITS << 16) | ((codes & 0x8000) << 16))
