"""The largest of every few entries. A block is a few vectors, and each lane picks one of them."""

import numpy as np

from thinwire.kernels.cpu.bits import pack, unpack
from thinwire.kernels.cpu.floats import (
    NAN_BITS,
    OVERFLOW_BITS,
    Array,
    from_bfloat16,
    magnitude_bits,
    to_bfloat16,
    zeros,
)
from thinwire.kernels.cpu.lanes import (
    LANES,
    from_bits,
    inline,
    kernel,
    lane_numbers,
    load,
    max_of_ints,
    store,
    stream,
    sum_of_floats,
    where,
)


@kernel
def encode(own: Array, shared: Array, scales: Array, packed: Array, bits: int) -> None:
    """`shared` is empty when `own` is to be sent as it is."""
    ways = 1 << (bits - 1)
    for block in range(scales.size):
        start = block * ways * LANES
        codes = lane_numbers() & 0
        largest = codes - 1
        for way in range(ways):
            at = start + way * LANES
            values = stream(own, at)
            if shared.size:
                values = values - stream(shared, at)
            wins = largest < magnitude_bits(values)
            largest = where(wins, magnitude_bits(values), largest)
            first = (codes & 0) + 2 * way
            codes = where(wins, where(values < 0, first + 1, first), codes)
        mean = sum_of_floats(from_bits(largest)) / np.float32(min(own.size - start, LANES))
        scales[block] = to_bfloat16(mean) if max_of_ints(largest) < OVERFLOW_BITS else NAN_BITS
        pack(codes, bits, packed, block * LANES, scales.size * LANES)


@kernel
def add(scales: Array, packed: Array, out: Array, weight: np.float32, bits: int) -> None:
    total = np.empty(LANES << (bits - 1), np.float32)
    for block in range(scales.shape[1]):
        _decode(scales, packed, block, weight, bits, total)
        for offset in range(0, total.size, LANES):
            at = block * total.size + offset
            store(out, at, stream(out, at) + load(total, offset))


@kernel
def settle(
    own: Array,
    shared: Array,
    sent: tuple[Array, Array],
    agreed: tuple[Array, Array],
    weight: np.float32,
    kept: np.float32,
    bits: int,
) -> None:
    gone, moved = np.empty((2, LANES << (bits - 1)), np.float32)
    for block in range(agreed[0].shape[1]):
        _decode(sent[0], sent[1], block, np.float32(1), bits, gone)
        _decode(agreed[0], agreed[1], block, weight, bits, moved)
        for offset in range(0, moved.size, LANES):
            at = block * moved.size + offset
            old, left = stream(shared, at), zeros()
            if len(sent[0]):
                left = stream(own, at) - old - load(gone, offset)
            new = old + load(moved, offset)
            store(shared, at, new)
            store(own, at, new + left * kept)


@inline
def _decode(
    scales: Array, packed: Array, block: int, weight: np.float32, bits: int, total: Array
) -> None:
    for offset in range(0, total.size, LANES):
        store(total, offset, 0.0)
    for row in range(len(scales)):
        codes = unpack(packed[row], bits, block * LANES)
        size = from_bfloat16(scales[row, block]) * weight
        values = where(codes & 1 < 1, size, -size)
        for way in range(total.size // LANES):
            picked = where((codes >> 1) ^ way < 1, values, 0.0)
            store(total, way * LANES, load(total, way * LANES) + picked)
