"""Loops that give every entry a short code."""

from typing import Any

import numpy as np

from thinwire.kernels.cpu.bits import at_least, at_most, pack, random_bits, unpack
from thinwire.kernels.cpu.floats import ROUNDER, Array, magnitude_bits
from thinwire.kernels.cpu.lanes import (
    LANES,
    bits_of,
    from_bits,
    inline,
    kernel,
    lane_numbers,
    load,
    look_up,
    max_of_ints,
    read_int32,
    store,
    stream,
    sum_of_ints,
    to_floats,
    to_ints,
    where,
    write_word,
)
from thinwire.kernels.cpu.marks import summing_kernel
from thinwire.kernels.layout import (
    GREATEST_POWER,
    LEAST_POWER,
    STREAM_SLACK,
    TIER_STARTS,
    TIER_STEPS,
)


@summing_kernel
def block_norms(values: Array, block: int) -> Array:
    norms = np.empty(-(-values.size // block))
    for index in range(norms.size):
        entries, squares = values[index * block : (index + 1) * block], 0.0
        for at in range(entries.size):
            squares += np.float64(entries[at]) * np.float64(entries[at])
        norms[index] = np.sqrt(squares)
    return norms


@kernel
def round_to_levels(
    values: Array,
    units: Array,
    block: int,
    top: int,
    bits: int,
    fraction: int,
    key: int,
    codes: Array,
) -> None:
    for index in range(units.size):
        factor = np.float32(1) / units[index]
        for at in range(index * block, min((index + 1) * block, values.size), LANES):
            levels = at_least(at_most(stream(values, at) * factor, top), -top)
            fixed = to_ints(levels * (1 << fraction)) + random_bits(at, key, fraction)
            pack((fixed >> fraction) + top, bits, codes, at, values.size)


@kernel
def add_levels(codes: Array, units: Array, block: int, top: int, bits: int, out: Array) -> None:
    for index in range(units.size):
        for at in range(index * block, min((index + 1) * block, out.size), LANES):
            levels = to_floats(unpack(codes, bits, at) - top)
            store(out, at, stream(out, at) + levels * units[index])


@kernel
def round_to_powers(values: Array, key: int, codes: Array) -> None:
    for at in range(0, values.size, LANES):
        group = stream(values, at)
        size = at_most(magnitude_bits(group), (GREATEST_POWER + 127) << 23)
        exponents = ((size + random_bits(at, key, 23)) >> 23) - 127
        pack(_signed(at_least(exponents - LEAST_POWER + 1, 0), group), 8, codes, at, values.size)


@kernel
def round_to_decades(values: Array, factor: np.float32, cells: Array, codes: Array) -> None:
    """A magnitude's high half picks a cell, and its low half may carry into the cell's code."""
    for at in range(0, values.size, LANES):
        group = stream(values, at)
        size = magnitude_bits(group * factor)
        nearest = (look_up(cells, at_most(size >> 16, cells.size - 1)) + (size & 0xFFFF)) >> 16
        pack(_signed(nearest, group), 8, codes, at, values.size)


@kernel
def sort_into_bins(values: Array, edges: Array, bits: int, codes: Array) -> Array:
    sums, counts = np.zeros(1 << bits), np.zeros(1 << bits)
    found = np.empty(LANES, np.uint32)
    for at in range(0, values.size, LANES):
        group, bins = stream(values, at), lane_numbers() & 0
        for bit in range(bits - 1, -1, -1):
            higher = bins | (1 << bit)
            bins = where(group >= look_up(edges, higher - 1), higher, bins)
        pack(bins, bits, codes, at, values.size)
        store(found, 0, bins)
        for lane in range(min(LANES, values.size - at)):
            sums[found[lane]] += values[np.uint64(at + lane)]
            counts[found[lane]] += 1
    for code in range(sums.size):
        sums[code] /= max(counts[code], 1)
    return sums


@kernel
def add_from_table(codes: Array, bits: int, table: Array, out: Array) -> None:
    for at in range(0, out.size, LANES):
        store(out, at, stream(out, at) + look_up(table, unpack(codes, bits, at)))


@kernel
def take_tiers(values: Array, bound: np.float32, tiers: Array, entries: Array) -> int:
    words, widths = np.empty(LANES, np.int32), np.empty(LANES, np.int32)
    end = 0
    for at in range(0, values.size, LANES):
        group, tier = stream(values, at), lane_numbers() & 0
        for start in TIER_STARTS:
            tier = where(
                from_bits(magnitude_bits(group)) >= np.float32(start) * bound, tier + 1, tier
            )
        pack(tier, 2, tiers, at, values.size)
        if not max_of_ints(tier):
            continue
        short, long = np.float32(TIER_STEPS[0]) * bound, np.float32(TIER_STEPS[1]) * bound
        units = group * where(tier < 2, np.float32(1) / short, np.float32(1) / long)
        limit = where(tier < 2, 127.0, 32767.0)
        rounded = at_least(at_most(units, limit), limit * -1.0) + ROUNDER
        word = bits_of(where(tier < 3, rounded, group))
        store(values, at, group - _from_words(word, tier, bound))
        store(words, 0, word)
        store(widths, 0, (1 << tier) >> 1)
        # Each entry writes a whole word, and the next overwrites what was too much.
        for lane in range(LANES):
            write_word(entries, end, words[lane])
            end += widths[lane]
    return end


@kernel
def add_tiers(
    tiers: Array, entries: Array, bound: np.float32, out: Array, weight: np.float32
) -> None:
    words, widths = np.empty(LANES, np.int32), np.empty(LANES, np.int32)
    start = 0
    for at in range(0, out.size, LANES):
        tier = unpack(tiers, 2, at)
        width = (1 << tier) >> 1
        length = sum_of_ints(width)
        if not length or start + length + STREAM_SLACK > entries.size:  # Peers wrote these.
            continue
        store(widths, 0, width)
        for lane in range(LANES):
            words[lane] = read_int32(entries, start)
            start += widths[lane]
        store(out, at, stream(out, at) + _from_words(load(words, 0), tier, bound) * weight)


@inline
def _signed(codes: Any, group: Any) -> Any:
    return where(group < 0, codes | 0x80, codes)


@inline
def _from_words(words: Any, tier: Any, bound: np.float32) -> Any:
    short = to_floats((words << 24) >> 24) * (np.float32(TIER_STEPS[0]) * bound)
    long = to_floats((words << 16) >> 16) * (np.float32(TIER_STEPS[1]) * bound)
    return where(tier < 2, where(tier < 1, 0.0, short), where(tier < 3, long, from_bits(words)))
