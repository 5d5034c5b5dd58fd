"""Loops for a stream in which each entry takes 0, 1, 2 or 4 bytes."""

import numpy as np

from thinwire.kernels.cpu.bits import at_most, unpack
from thinwire.kernels.cpu.floats import ROUNDER, Array, magnitude_bits
from thinwire.kernels.cpu.lanes import (
    LANES,
    bitmask,
    bits_of,
    count_set_bits,
    from_bits,
    inline,
    kernel,
    lane_numbers,
    load,
    prefetch,
    read_int32,
    read_uint64,
    store,
    stream,
    to_floats,
    where,
    write_word,
)
from thinwire.kernels.layout import STREAM_SLACK, TIER_STARTS, TIER_STEPS


@kernel
def take(values: Array, bound: np.float32, tiers: Array, entries: Array) -> int:
    words, widths = np.empty(LANES, np.int32), np.empty(LANES, np.uint8)
    coarse, fine = np.float32(TIER_STEPS[0]) * bound, np.float32(TIER_STEPS[1]) * bound
    zeros, end = lane_numbers() & 0, 0
    for at in range(0, values.size, LANES):
        group = stream(values, at)
        size = from_bits(magnitude_bits(group))
        sent = size >= np.float32(TIER_STARTS[0]) * bound
        wide = size >= np.float32(TIER_STARTS[1]) * bound
        whole = size >= np.float32(TIER_STARTS[2]) * bound
        write_word(tiers, at // 4, bitmask(sent) ^ bitmask(wide) ^ bitmask(whole))
        write_word(tiers, at // 4 + 8, bitmask(wide))
        if not bitmask(sent):
            continue
        units = size * where(wide, np.float32(1) / fine, np.float32(1) / coarse)
        units = at_most(units, where(wide, 32767.0, 127.0))
        rounded = from_bits(bits_of(units) | (bits_of(group) ^ bits_of(size))) + ROUNDER
        error = group - (rounded - ROUNDER) * where(wide, fine, coarse)
        store(values, at, where(whole, 0.0, where(sent, error, group)))
        store(words, 0, bits_of(where(whole, group, rounded)))
        store(widths, 0, where(whole, 4, where(wide, 2, where(sent, 1, zeros))))
        _read_ahead(entries, end)
        # Each entry writes a whole word, and the next overwrites what was too much.
        for first in range(0, LANES, 8):
            # The running sums of eight widths, so that no address waits for the one before it.
            ends = np.int64(read_uint64(widths, first)) * 0x0101010101010101
            for lane in range(8):
                offset = ((ends << 8) >> (8 * lane)) & 0xFF
                write_word(entries, end + offset, words[first + lane])
            end += int(ends >> 56)
    return end


@kernel
def add(tiers: Array, entries: Array, bound: np.float32, out: Array, weight: np.float32) -> None:
    words, widths = np.empty(LANES, np.int32), np.empty(LANES, np.uint8)
    # Shifted to the top of its word, an entry keeps its sign and sheds the bytes that follow it.
    coarse = np.float32(TIER_STEPS[0] / 2**24) * bound
    fine = np.float32(TIER_STEPS[1] / 2**16) * bound
    start = 0
    for at in range(0, out.size, LANES):
        odd, high = read_uint64(tiers, at // 4), read_uint64(tiers, at // 4 + 8)
        length = count_set_bits(odd) + 2 * count_set_bits(high) + count_set_bits(odd & high)
        if not length or start + length + STREAM_SLACK > entries.size:  # Peers wrote these.
            continue
        tier = unpack(tiers, 2, at)
        store(widths, 0, (1 << tier) >> 1)
        _read_ahead(entries, start)
        for lane in range(LANES):
            words[lane] = read_int32(entries, start)
            start += widths[lane]
        word = load(words, 0)
        step = where(tier < 2, to_floats(tier) * coarse, fine)
        fixed = to_floats(word << (24 - ((tier & 2) << 2))) * step
        value = where(tier < 3, fixed, from_bits(word))
        store(out, at, stream(out, at) + value * weight)


@inline
def _read_ahead(entries: Array, at: int) -> None:
    for line in range(0, 4 * LANES, 64):
        prefetch(entries, at + 2048 + line)
