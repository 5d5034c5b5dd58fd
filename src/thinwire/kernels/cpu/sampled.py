"""Normalised steps, as the largest of a few drawn entries. A block is built in the cache."""

import functools
from typing import Any

import numpy as np

from thinwire.kernels.cpu.bits import at_least, pack, random_bits, unpack
from thinwire.kernels.cpu.floats import (
    NAN_BITS,
    Array,
    from_bfloat16,
    magnitude_bits,
    to_bfloat16,
    zeros,
)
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
    store,
    stream,
    sum_of_floats,
    where,
)
from thinwire.kernels.layout import SKETCH
from thinwire.kernels.reference.sampled import DEAD_ZONE, LEAST_PICK

Terms = tuple[Array, Array, int, np.float32, np.float32, np.float32]
"""A `Normalised`, whose gradient is empty if there is none."""
Draw = tuple[int, int, int, int, int]
"""Ways, choices, bits of a code, the key, and the first entry."""


@functools.partial(kernel, fastmath={"reassoc"})
def measure(grad: Array, columns: int, key: int, squares: Array, sketch: Array) -> None:
    squares[:], sketch[:] = 0, 0
    matrix, sketched = grad.reshape(-1, columns), 0
    for row in range(len(matrix)):
        while sketched < (row + 1) * columns:
            flips = random_bits(sketched, key, 1) << 31
            signed = from_bits(bits_of(stream(grad, sketched)) ^ flips)
            store(sketch, sketched % SKETCH, load(sketch, sketched % SKETCH) + signed)
            sketched += LANES
        total = np.float32(0)
        for column in range(columns):
            square = matrix[row, column] * matrix[row, column]
            squares[column] += square
            total += square
        squares[columns + row] = total


@kernel
def encode(
    residual: Array, terms: Terms, boost: np.float32, received: Array, draw: Draw, payload: Array
) -> None:
    ways, choices, bits, _, start = draw
    size, record = ways * LANES, 2 + 8 * bits
    total, places, values = _scratch(size)
    for block in range(payload.size // record):
        _normalise(terms, start + block * size, boost, size, total)
        firsts = _first_choices(draw, block)
        _add_rows(total, received, block, np.float32(1), draw, firsts, places, values)
        codes = firsts & 0
        largest = codes - 1
        choice = where(firsts < 1, 0, ways - firsts)
        for way in range(ways):
            entries = load(total, way * LANES) + stream(residual, block * size + way * LANES)
            sizes = where(choice < choices, magnitude_bits(entries), -1)
            wins = largest < sizes
            largest = where(wins, sizes, largest)
            codes = where(wins, where(entries < 0, 2 * choice + 3, 2 * choice + 2), codes)
            choice = where(choice < ways - 1, choice + 1, 0)
        _write(from_bits(largest), codes, bits, payload[block * record : (block + 1) * record])


@kernel
def add(
    target: Array, kept: np.float32, terms: Terms, rows: Array, weight: np.float32, draw: Draw
) -> None:
    size = draw[0] * LANES
    total, places, values = _scratch(size)
    for block in range(-(-target.size // size)):
        _normalise(terms, draw[4] + block * size, np.float32(1), size, total)
        if weight != 0:
            _add_rows(total, rows, block, weight, draw, _first_choices(draw, block), places, values)
        for offset in range(0, size, LANES):
            at = block * size + offset
            store(target, at, stream(target, at) * kept + load(total, offset))


@inline
def _scratch(size: int) -> tuple[Array, Array, Array]:
    """A block, with room for a row's last vector to run over, and one row's picks."""
    block = np.empty(size + LANES, np.float32)
    return block, np.empty(LANES, np.int32), np.empty(LANES, np.float32)


@inline
def _normalise(terms: Terms, start: int, boost: np.float32, size: int, total: Array) -> None:
    """What a vector writes past the end of its row, the next row overwrites."""
    grad, deviations, columns, gain, eps, limit = terms
    filled, count = 0, max(min(size, grad.size - start), 0)
    row, column = divmod(start, max(columns, 1))
    while filled < count:
        length, deviation = min(columns - column, count - filled), deviations[columns + row]
        for offset in range(0, length, LANES):
            divisors = load(deviations, column + offset) * deviation + eps
            steps = at_least(stream(grad, start + filled + offset) * gain / divisors, -limit)
            store(total, filled + offset, where(steps >= limit, limit, steps) * boost)
        filled, row, column = filled + length, row + 1, 0
    for offset in range(count, size, LANES):
        store(total, offset, 0.0)


@inline
def _first_choices(draw: Draw, block: int) -> Any:
    ways, _, _, key, start = draw
    return random_bits(start // ways + block * LANES, key, 16) * ways >> 16


@inline
def _add_rows(
    total: Array,
    rows: Array,
    block: int,
    weight: np.float32,
    draw: Draw,
    firsts: Any,
    places: Array,
    values: Array,
) -> None:
    ways, bits = draw[0], draw[2]
    at = block * (2 + 8 * bits)
    for row in range(len(rows)):
        size = from_bfloat16(np.int32(rows[row, at]) | np.int32(rows[row, at + 1]) << 8) * weight
        codes = unpack(rows[row, at + 2 :], bits, 0)
        groups = firsts + at_least((codes >> 1) - 1, 0)
        store(places, 0, where(groups < ways, groups, groups - ways) * LANES + lane_numbers())
        store(values, 0, where(codes < 2, zeros(), where(codes & 1 < 1, size, -size)))
        for lane in range(LANES):
            total[np.uint32(places[lane])] += values[lane]


@inline
def _write(sizes: Any, codes: Any, bits: int, record: Array) -> None:
    least = np.float32(LEAST_PICK)
    typical = sum_of_floats(sizes * sizes) / (sum_of_floats(sizes) + least)
    is_unsent = sizes < typical * np.float32(DEAD_ZONE) + least
    count = np.float32(max(LANES - count_set_bits(bitmask(is_unsent)), 1))
    mean = sum_of_floats(where(is_unsent, zeros(), sizes)) / count
    scale = to_bfloat16(mean) if np.isfinite(typical) else NAN_BITS
    record[0], record[1] = scale & 0xFF, scale >> 8
    pack(where(is_unsent, 0, codes), bits, record[2:], 0, LANES)
