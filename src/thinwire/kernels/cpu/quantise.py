"""Kernels that send every entry: 16-bit floats, and blocks of 8, 4 or 1 bits."""

from typing import Any

import numpy as np

from thinwire.kernels.cpu.floats import (
    NAN_BITS,
    OVERFLOW_BITS,
    ROUNDER,
    Array,
    from_bfloat16,
    from_float16,
    magnitude_bits,
    to_bfloat16,
    to_float16,
    zeros,
)
from thinwire.kernels.cpu.lanes import (
    LANES,
    bitmask,
    bits_of,
    from_bits,
    inline,
    kernel,
    load,
    max_of_ints,
    store,
    stream,
    sum_of_floats,
    to_floats,
    where,
)
from thinwire.kernels.layout import BLOCK, SMALLEST_SCALE

assert BLOCK == 2 * LANES, "a block is handled as a low and a high vector"


@kernel
def accumulate(grad: Array, residual: Array, gain: np.float32) -> bool:
    overflowed = False
    for at in range(0, grad.size, LANES):
        total = stream(residual, at) + stream(grad, at) * gain
        if max_of_ints(magnitude_bits(total)) >= OVERFLOW_BITS:
            total = where(magnitude_bits(total) < OVERFLOW_BITS, total, load(residual, at))
            overflowed = True
        store(residual, at, total)
    return not overflowed


@kernel
def encode_halves(grad: Array, residual: Array, gain: np.float32, codes: Array, bf16: bool) -> None:
    for at in range(0, grad.size, LANES):
        old = stream(residual, at)
        total = old + stream(grad, at) * gain
        finite = magnitude_bits(total) < OVERFLOW_BITS
        code = to_bfloat16(total) if bf16 else to_float16(total)
        sent = from_bfloat16(code) if bf16 else from_float16(code)
        store(codes, at, where(finite, code, NAN_BITS))
        store(residual, at, where(finite, total - sent, old))


@kernel
def decode_halves(codes: Array, out: Array, weight: np.float32, bf16: bool) -> None:
    for at in range(0, out.size, LANES):
        total = zeros()
        for rank in range(len(codes)):
            code = load(codes[rank], at)
            total = total + (from_bfloat16(code) if bf16 else from_float16(code)) * weight
        store(out, at, total)


@kernel
def encode_integers(
    grad: Array, residual: Array, gain: np.float32, scales: Array, codes: Array, bits: int
) -> None:
    top_level = np.float32((1 << (bits - 1)) - 1)
    for block in range(scales.size):
        at = block * BLOCK
        low, high, peak = _feed_block(grad, residual, gain, at)
        if peak >= OVERFLOW_BITS:
            scales[block] = NAN_BITS
            low = high = zeros()
        else:
            scales[block] = to_bfloat16(
                max(from_bits(peak) / top_level, np.float32(SMALLEST_SCALE))
            )
            scale = from_bfloat16(scales[block])
            low = _round_to_levels(low, scale, residual, at)
            high = _round_to_levels(high, scale, residual, at + LANES)
        if bits == 8:
            store(codes, at, bits_of(low))
            store(codes, at + LANES, bits_of(high))
        else:
            store(codes, at // 2, (bits_of(low) & 0xF) | (bits_of(high) << 4))


@kernel
def decode_integers(scales: Array, codes: Array, out: Array, weight: np.float32, bits: int) -> None:
    for block in range(scales.shape[1]):
        at = block * BLOCK
        low = high = zeros()
        for rank in range(len(codes)):
            if bits == 8:
                low_levels, high_levels = load(codes[rank], at), load(codes[rank], at + LANES)
            else:
                pairs = load(codes[rank], at // 2)
                low_levels, high_levels = (pairs << 28) >> 28, pairs >> 4
            scale = from_bfloat16(scales[rank, block]) * weight
            low = low + to_floats(low_levels) * scale
            high = high + to_floats(high_levels) * scale
        store(out, at, low)
        store(out, at + LANES, high)


@kernel
def encode_signs(
    grad: Array, residual: Array, gain: np.float32, scales: Array, words: Array
) -> None:
    for block in range(scales.size):
        at = block * BLOCK
        low, high, peak = _feed_block(grad, residual, gain, at)
        if peak >= OVERFLOW_BITS:
            scales[block] = NAN_BITS
            words[2 * block] = words[2 * block + 1] = 0
            continue
        total = sum_of_floats(from_bits(magnitude_bits(low)) + from_bits(magnitude_bits(high)))
        scales[block] = to_bfloat16(total / np.float32(min(BLOCK, grad.size - at)))
        scale = from_bfloat16(scales[block])
        words[2 * block], words[2 * block + 1] = bitmask(low < 0), bitmask(high < 0)
        store(residual, at, low - where(low < 0, -scale, scale))
        store(residual, at + LANES, high - where(high < 0, -scale, scale))


@kernel
def decode_signs(scales: Array, words: Array, out: Array, weight: np.float32) -> None:
    for word in range(words.shape[1]):
        total = zeros()
        for rank in range(len(words)):
            scale = from_bfloat16(scales[rank, word // 2]) * weight
            total = total + where(bitmask(words[rank, word]), -scale, scale)
        store(out, word * LANES, total)


@inline
def _feed_block(grad: Array, residual: Array, gain: np.float32, at: int) -> tuple[Any, Any, Any]:
    """Residual plus gradient for the two halves of a block, and the bits of their peak."""
    low = stream(residual, at) + stream(grad, at) * gain
    high = stream(residual, at + LANES) + stream(grad, at + LANES) * gain
    low_size, high_size = magnitude_bits(low), magnitude_bits(high)
    return low, high, max_of_ints(where(low_size < high_size, high_size, low_size))


@inline
def _round_to_levels(values: Any, scale: np.float32, residual: Array, at: int) -> Any:
    """Store the rounding error, and return floats whose low bits are the levels."""
    shifted = values * (np.float32(1) / scale) + ROUNDER
    store(residual, at, values - (shifted - ROUNDER) * scale)
    return shifted
