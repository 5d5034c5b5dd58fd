"""Loops that single out entries, by their size or by chance."""

import functools
from typing import Any

import numpy as np

from thinwire.kernels.cpu.bits import at_most, lanes_in_use, random_bits
from thinwire.kernels.cpu.floats import Array, magnitude_bits
from thinwire.kernels.cpu.lanes import (
    LANES,
    bitmask,
    count_set_bits,
    from_bits,
    inline,
    kernel,
    lane_numbers,
    lowest_set_bit,
    read_uint64,
    store,
    stream,
    to_floats,
    to_ints,
    where,
    write_word,
)
from thinwire.kernels.layout import SEGMENT_BITS

summing_kernel = functools.partial(kernel, fastmath={"reassoc"})
"""Free to sum in any order, which in float64 all but never shows in a float32 result."""


@summing_kernel
def survey(values: Array, low: np.float32, high: np.float32) -> Array:
    low_sum = high_sum = squares = 0.0
    low_count = high_count = peak = 0
    for at in range(values.size):
        value, wide = values[at], np.float64(values[at])
        low_sum += wide if value < low else 0.0
        high_sum += wide if value >= high else 0.0
        low_count += value < low
        high_count += value >= high
        squares += wide * wide
        peak = max(peak, magnitude_bits(value))
    return np.array([low_sum, low_count, high_sum, high_count, squares, from_bits(peak)])


@kernel
def mark(values: Array, low: np.float32, high: np.float32, marks: Array) -> int:
    count = 0
    for at in range(0, values.size, LANES):
        group = stream(values, at)
        word = (bitmask(group < low) | bitmask(group >= high)) & lanes_in_use(values.size, at)
        write_word(marks, at // 8, word)
        count += count_set_bits(word)
    return count


@kernel
def list_marks(marks: Array, ends: Array, offsets: Array) -> None:
    listed = 0
    for at in range(0, 8 * marks.size, LANES):
        word = read_uint64(marks, at // 8)
        while word:
            offsets[listed] = at + lowest_set_bit(word)
            word &= word - np.uint64(1)
            listed += 1
        ends[at >> SEGMENT_BITS] = listed


@kernel
def mark_listed(ends: Array, offsets: Array, marks: Array) -> None:
    for segment in range(ends.size):
        start = max(ends[segment - 1], 0) if segment else 0
        for entry in range(start, min(ends[segment], offsets.size)):
            position = (segment << SEGMENT_BITS) | (offsets[entry] & 0xFFFF)
            if position >> 3 < marks.size:  # Peers wrote these.
                marks[position >> 3] |= 1 << (position & 7)


@kernel
def add_by_mark(marks: Array, levels: Array, out: Array) -> None:
    plain, marked = levels[0], levels[1]
    for at in range(0, out.size, LANES):
        store(out, at, stream(out, at) + where(bitmask(read_uint64(marks, at // 8)), marked, plain))


@kernel
def take_marked(marks: Array, values: Array, taken: Array) -> None:
    start = 0
    for at in range(0, values.size, LANES):
        word = left = read_uint64(marks, at // 8)
        if not word:
            continue
        group, stop = stream(values, at), start + count_set_bits(word)
        if stop - start == LANES:
            store(taken, start, group)
        else:
            for entry in range(start, stop):
                taken[np.uint64(entry)] = values[np.uint64(at + lowest_set_bit(left))]
                left &= left - np.uint64(1)
        store(values, at, where(bitmask(word), 0.0, group))
        start = stop


@kernel
def add_marked(marks: Array, taken: Array, out: Array, weight: np.float32) -> None:
    start = 0
    for at in range(0, out.size, LANES):
        # Bounds are checked: peers wrote these.
        word = read_uint64(marks, at // 8) & lanes_in_use(out.size, at)
        stop = min(start + count_set_bits(word), taken.size)
        if stop - start == LANES:
            store(out, at, stream(out, at) + stream(taken, start) * weight)
        else:
            for entry in range(start, stop):
                out[np.uint64(at + lowest_set_bit(word))] += taken[np.uint64(entry)] * weight
                word &= word - np.uint64(1)
        start = stop


@kernel
def take_random(values: Array, taken: Array, key: int, shift: int) -> None:
    positions = np.empty(LANES, np.uint32)
    for at in range(0, taken.size, LANES):
        store(positions, 0, _random_positions(values.size, taken.size, at, key, shift))
        for lane in range(min(LANES, taken.size - at)):
            taken[np.uint64(at + lane)] = values[positions[lane]]
            values[positions[lane]] = 0


@kernel
def add_random(taken: Array, out: Array, weight: np.float32, key: int, shift: int) -> None:
    positions = np.empty(LANES, np.uint32)
    for at in range(0, taken.size, LANES):
        store(positions, 0, _random_positions(out.size, taken.size, at, key, shift))
        for lane in range(min(LANES, taken.size - at)):
            out[positions[lane]] += taken[np.uint64(at + lane)] * weight


@inline
def _random_positions(numel: int, count: int, at: int, key: int, shift: int) -> Any:
    run = (numel << 24) // count  # In fixed point, whose two parts each fit a lane.
    fractions = lane_numbers() * (run & 0xFFFFFF) + ((at * run) & 0xFFFFFF)
    starts = lane_numbers() * (run >> 24) + (fractions >> 24) + ((at * run) >> 24)
    lengths = (((fractions & 0xFFFFFF) + (run & 0xFFFFFF)) >> 24) + (run >> 24)
    offsets = to_ints(to_floats(random_bits(at, key, 24)) * 2.0**-24 * to_floats(lengths))
    positions = starts + at_most(offsets, lengths - 1) - shift
    return where(positions < 0, positions + numel, positions)
