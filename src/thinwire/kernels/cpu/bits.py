"""Random bits and packed codes, a group at a time. `reference.bits` gives the same."""

from typing import Any

import numpy as np

from thinwire.kernels.cpu.floats import Array
from thinwire.kernels.cpu.lanes import (
    LANES,
    bitmask,
    inline,
    lane_numbers,
    load,
    read_int32,
    store,
    where,
    write_word,
)
from thinwire.kernels.layout import GROUP
from thinwire.kernels.reference.bits import MULTIPLIERS

assert GROUP == LANES, "a group is handled as one vector"


@inline
def random_bits(at: int, key: int, bits: int) -> Any:
    hashes = (lane_numbers() + at) * MULTIPLIERS[0] + key
    hashes = (hashes ^ ((hashes >> 16) & 0xFFFF)) * MULTIPLIERS[1]
    hashes = (hashes ^ ((hashes >> 13) & 0x7FFFF)) * MULTIPLIERS[2]
    return (hashes >> (32 - bits)) & ((1 << bits) - 1)


@inline
def lanes_in_use(numel: int, at: int) -> Any:
    return ~np.uint64(0) >> np.uint64(max(at + LANES - numel, 0))


@inline
def pack(codes: Any, bits: int, packed: Array, at: int, numel: int) -> None:
    if bits == 8:
        store(packed[:numel], at, codes)
        return
    for bit in range(bits):
        word = bitmask((codes << (31 - bit)) < 0) & lanes_in_use(numel, at)
        write_word(packed, at // 8 * bits + 8 * bit, word)


@inline
def unpack(packed: Array, bits: int, at: int) -> Any:
    if bits == 8:
        return load(packed, at) & 0xFF
    codes = zeros = lane_numbers() & 0
    for bit in range(bits):
        # Without AVX-512, shifts are much cheaper than turning the word into flags.
        start = at // 8 * bits + 8 * bit
        low, high = zeros + read_int32(packed, start), zeros + read_int32(packed, start + 4)
        halves = where(lane_numbers() < 32, low, high)
        codes = codes | (((halves >> (lane_numbers() & 31)) & 1) << bit)
    return codes


@inline
def at_most(lanes: Any, limit: Any) -> Any:
    return where(lanes < limit, lanes, limit)


@inline
def at_least(lanes: Any, limit: Any) -> Any:
    return where(lanes < limit, limit, lanes)
