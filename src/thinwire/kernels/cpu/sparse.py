"""Exact top-k in one pass over memory.

A sample gives a threshold a little below the k-th largest magnitude. The pass that updates
momentum and residual also collects the few entries above it, and the exact top k is taken from
those. The sample affects only speed: a threshold that is too low rises whenever the candidates
fill their buffer, and one that is too high costs a second pass.
"""

import math
from typing import Any

import numpy as np

from thinwire.kernels.cpu.floats import (
    NAN_BITS,
    OVERFLOW_BITS,
    Array,
    from_bfloat16,
    magnitude_bits,
    to_bfloat16,
)
from thinwire.kernels.cpu.lanes import (
    LANES,
    bitmask,
    count_set_bits,
    inline,
    kernel,
    load,
    lowest_set_bit,
    max_of_ints,
    prefetch,
    store,
    stream,
    where,
)
from thinwire.kernels.layout import SEGMENT_BITS

Rates = tuple[np.float32, np.float32, np.float32, np.float32]
"""The feed's gain, then its momentum's decay, carry and boost."""

_SAMPLE_STRIDE = 256
"""At most one entry in so many is sampled, because each is a cache miss."""

_SAMPLED_WINNERS = 64
"""The sample need be no larger than to hold so many of the top k."""

_UNROLLED_HITS = 3

_LOOK_AHEAD = 48
"""How many scattered entries are being fetched while one is handled."""


@kernel
def encode(
    grad: Array,
    residual: Array,
    velocity: Array,
    rates: Rates,
    masking: bool,
    ends: Array,
    offsets: Array,
    values: Array,
) -> None:
    """`velocity` is empty when there is no momentum."""
    count = values.size
    threshold, expected = _estimate_threshold(grad, residual, velocity, rates, count)
    capacity = min(2 * expected, grad.size) + 2 * LANES
    positions = np.empty(capacity, np.int32)
    found, finite = _feed_and_collect(grad, residual, velocity, rates, threshold, positions, count)
    if found < count:
        # The gradient is all zeros by now, so without momentum this pass changes nothing.
        found, _ = _feed_and_collect(grad, residual, velocity[:0], rates, 0, positions, count)
    _keep_largest(residual, positions[:found], count)

    ends[:] = 0
    for entry in range(count):
        position, upcoming = positions[entry], positions[min(entry + _LOOK_AHEAD, count - 1)]
        prefetch(residual, upcoming)
        ends[position >> SEGMENT_BITS] = entry + 1
        offsets[entry] = position
        values[entry] = to_bfloat16(residual[position])
        residual[position] -= from_bfloat16(values[entry])
        if masking:
            prefetch(velocity, upcoming)
            velocity[position] = 0
    for segment in range(1, ends.size):
        ends[segment] = max(ends[segment], ends[segment - 1])
    if not finite:
        values[0] = NAN_BITS


@kernel
def decode(ends: Array, offsets: Array, values: Array, out: Array, weight: np.float32) -> None:
    # All ranks add to a segment while it is in cache. Bounds are checked: peers wrote these.
    for segment in range(ends.shape[1]):
        for rank in range(len(ends)):
            start = max(ends[rank, segment - 1], 0) if segment else 0
            stop, base = min(ends[rank, segment], values.shape[1]), segment << SEGMENT_BITS
            for entry in range(start, stop):
                prefetch(out, base | (offsets[rank, entry] & 0xFFFF))
            for entry in range(start, stop):
                position = base | (offsets[rank, entry] & 0xFFFF)
                if position < out.size:
                    out[position] += from_bfloat16(values[rank, entry]) * weight


@inline
def _estimate_threshold(
    grad: Array, residual: Array, velocity: Array, rates: Rates, count: int
) -> tuple[int, int]:
    """Magnitude bits that a little over `count` entries should reach, and how many."""
    gain, _, carry, boost = rates
    stride = max(_SAMPLE_STRIDE, count // _SAMPLED_WINNERS)
    sample = np.empty(grad.size // stride, np.int32)
    winners = count / stride
    wanted = int(winners + 3 * math.sqrt(winners)) + 3
    if wanted >= sample.size:
        return 0, grad.size
    for index in range(sample.size):
        # The jitter keeps the sample from following one column of a matrix.
        at = index * stride + ((((index * 0x9E3779B1) & 0xFFFFFFFF) * stride) >> 32)
        update = grad[at] * gain
        if velocity.size:
            update = velocity[at] * carry + update * boost
        sample[index] = magnitude_bits(residual[at] + update)
    return _kth_largest(sample, wanted)[0], wanted * stride


@kernel
def _feed_and_collect(
    grad: Array,
    residual: Array,
    velocity: Array,
    rates: Rates,
    threshold: int,
    positions: Array,
    count: int,
) -> tuple[int, bool]:
    """Update state, zero the gradient, and list candidates in order. Return how many."""
    gain, decay, carry, boost = rates
    overflowed = False
    found = 0
    for at in range(0, grad.size, LANES):
        fresh = update = speed = stream(grad, at) * gain
        if velocity.size:
            speed = stream(velocity, at)
            update = speed * carry + fresh * boost
            speed = speed * decay + fresh
        total = stream(residual, at) + update
        # Without AVX-512, masking every vector costs more than all the rest of the loop.
        if max_of_ints(magnitude_bits(total)) >= OVERFLOW_BITS:
            finite, overflowed = magnitude_bits(total) < OVERFLOW_BITS, True
            total = where(finite, total, load(residual, at))
            speed = where(finite, speed, load(velocity, at))
        store(residual, at, total)
        if velocity.size:
            store(velocity, at, speed)
        store(grad, at, 0.0)

        hits = bitmask(magnitude_bits(total) >= threshold)
        if grad.size - at < LANES:
            hits &= np.uint64((1 << (grad.size - at)) - 1)
        found = _append_hits(positions, found, hits, at)
        if found > positions.size - LANES:
            # Later entries lose ties, so from here on only a larger one can be chosen.
            threshold = _keep_largest(residual, positions[:found], count) + 1
            found = count
    return found, not overflowed


@inline
def _append_hits(positions: Array, found: int, hits: Any, at: int) -> int:
    end = found + count_set_bits(hits)
    # Writing a few entries whether or not they exist is cheaper than a mispredicted branch.
    for entry in range(_UNROLLED_HITS):
        positions[np.uint64(found + entry)] = at + lowest_set_bit(hits)
        hits &= hits - np.uint64(1)
    for entry in range(found + _UNROLLED_HITS, end):
        positions[entry] = at + lowest_set_bit(hits)
        hits &= hits - np.uint64(1)
    return end


@kernel
def _keep_largest(residual: Array, positions: Array, count: int) -> int:
    """Move the `count` largest to the front, in order. Return the least one's magnitude bits."""
    keys = np.empty(positions.size, np.int32)
    for index in range(keys.size):
        prefetch(residual, positions[min(index + _LOOK_AHEAD, keys.size - 1)])
        keys[index] = magnitude_bits(residual[positions[index]])
    least, ties = _kth_largest(keys, count)
    kept = 0
    for index in range(keys.size):
        tied = keys[index] == least
        positions[kept] = positions[index]
        kept += (keys[index] > least) | (tied & (ties > 0))
        ties -= tied
    return least


@kernel
def _kth_largest(keys: Array, rank: int) -> tuple[int, int]:
    """Radix selection: the key, and how many of the top `rank` are equal to it."""
    histogram = np.empty(1 << 11, np.int32)
    prefix = 0
    for shift, width in ((20, 11), (10, 10), (0, 10)):
        histogram[:] = 0
        for key in keys:
            histogram[(key >> shift) & ((1 << width) - 1)] += key >> (shift + width) == prefix
        digit = (1 << width) - 1
        while histogram[digit] < rank:
            rank -= histogram[digit]
            digit -= 1
        prefix = (prefix << width) | digit
    return prefix, rank
