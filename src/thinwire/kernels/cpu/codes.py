"""Loops that give every entry a short code."""

from typing import Any

import numpy as np

from thinwire.kernels.cpu.bits import at_least, at_most, pack, random_bits, unpack
from thinwire.kernels.cpu.floats import Array, magnitude_bits
from thinwire.kernels.cpu.lanes import (
    LANES,
    inline,
    kernel,
    lane_numbers,
    look_up,
    store,
    stream,
    to_floats,
    to_ints,
    where,
)
from thinwire.kernels.cpu.marks import summing_kernel
from thinwire.kernels.layout import GREATEST_POWER, LEAST_POWER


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
    picks = np.empty(LANES, np.uint32)
    for at in range(0, values.size, LANES):
        group = stream(values, at)
        size = magnitude_bits(group * factor)
        store(picks, 0, at_most(size >> 16, cells.size - 1))
        nearest = (look_up(cells, picks) + (size & 0xFFFF)) >> 16
        pack(_signed(nearest, group), 8, codes, at, values.size)


@kernel
def sort_into_bins(values: Array, edges: Array, bits: int, codes: Array) -> Array:
    sums, counts = np.zeros(1 << bits), np.zeros(1 << bits)
    found = np.empty(LANES, np.uint32)
    for at in range(0, values.size, LANES):
        group, bins = stream(values, at), lane_numbers() & 0
        for bit in range(bits - 1, -1, -1):
            higher = bins | (1 << bit)
            store(found, 0, higher - 1)
            bins = where(group >= look_up(edges, found), higher, bins)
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
    found = np.empty(LANES, np.uint32)
    for at in range(0, out.size, LANES):
        if bits == 8 and at + LANES <= out.size:
            store(out, at, stream(out, at) + look_up(table, codes[at:]))
        else:
            store(found, 0, unpack(codes, bits, at))
            store(out, at, stream(out, at) + look_up(table, found))


@inline
def _signed(codes: Any, group: Any) -> Any:
    return where(group < 0, codes | 0x80, codes)
