"""Blocks of 8-bit, 4-bit or 1-bit integers, each with its scale."""

import triton
import triton.language as tl

from thinwire.kernels import layout
from thinwire.kernels.gpu.floats import (
    NAN_BITS,
    OVERFLOW_BITS,
    from_bfloat16,
    magnitude_bits,
    pack_bits,
    round_to_even,
    sum_by_halving,
    to_bfloat16,
)
from thinwire.kernels.gpu.launching import Kernel
from thinwire.kernels.gpu.table import (
    FACTOR,
    NUMEL,
    PAYLOADS,
    RANKS,
    SETTING,
    STATE,
    STRIDE,
    pointer,
    scalar,
)
from thinwire.kernels.gpu.tiles import (
    PART,
    entries,
    load_values,
    over_parts,
    over_tile,
    store_values,
)

_BLOCK = tl.constexpr(layout.BLOCK)
_HALVINGS = tl.constexpr(layout.BLOCK.bit_length() - 1)
_SMALLEST_SCALE = tl.constexpr(layout.SMALLEST_SCALE)


@Kernel
def encode(table: tl.tensor, jobs: tl.tensor) -> None:
    over_tile(table, jobs, _encode, ())


@triton.jit
def _encode(job: tl.tensor, start: tl.tensor, length: tl.tensor, size: tl.constexpr) -> None:
    bits, blocks = tl.load(job + SETTING).to(tl.int32), tl.arange(0, size // _BLOCK)[:, None]
    at = blocks * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    inside, present = at < length, blocks * _BLOCK < length
    residual = entries(job + STATE, tl.float32, start, at)
    total = tl.load(residual, inside, other=0.0)
    total += load_values(job, start, at, inside) * scalar(job + FACTOR)

    peaks = tl.max(magnitude_bits(total), 1, keep_dims=True)
    finite = peaks < OVERFLOW_BITS
    scales, codes = _fields(job, start, bits)
    if bits == 1:
        counts = tl.minimum(length - blocks * _BLOCK, _BLOCK).to(tl.float32)
        scale = to_bfloat16(tl.div_rn(sum_by_halving(tl.abs(total), _HALVINGS), counts))
        negative = (total < 0) & finite
        levels = tl.where(negative, -1.0, 1.0)
        _store_rows(codes, pack_bits(negative.to(tl.int32)), present)
    else:
        top = ((1 << (bits - 1)) - 1).to(tl.float32)
        unit = tl.div_rn(peaks.to(tl.float32, bitcast=True), top)
        scale = to_bfloat16(tl.maximum(unit, _SMALLEST_SCALE))
        levels = tl.where(finite, round_to_even(total * tl.div_rn(1.0, from_bfloat16(scale))), 0.0)
        if bits == 8:
            tl.store(codes + at, levels.to(tl.int32).to(tl.int8), inside)
        else:
            halves = tl.reshape(levels.to(tl.int32) & 0xF, (size // _BLOCK, 2, _BLOCK // 2))
            pairs = tl.sum(halves << (4 * tl.arange(0, 2))[None, :, None], 1)
            _store_rows(codes, pairs.to(tl.int8), present)
    tl.store(scales + blocks, tl.where(finite, scale, NAN_BITS), present)
    tl.store(residual, total - levels * from_bfloat16(scale), inside & finite)


@Kernel
def decode(table: tl.tensor, jobs: tl.tensor) -> None:
    over_parts(table, jobs, _decode)


@triton.jit
def _decode(job: tl.tensor, start: tl.tensor, length: tl.tensor) -> None:
    bits, weight = tl.load(job + SETTING).to(tl.int32), scalar(job + FACTOR)
    blocks, lanes = tl.arange(0, PART // _BLOCK)[:, None], tl.arange(0, _BLOCK)[None, :]
    at, width = blocks * _BLOCK + lanes, bits * (_BLOCK // 8)
    places = blocks * width + tl.where(bits == 1, lanes >> 3, lanes & (width - 1))
    lowest = tl.where(bits == 1, lanes & 7, lanes // width * bits)

    scales, codes = _fields(job, start, bits)
    stride, total = tl.load(job + STRIDE), tl.zeros((PART // _BLOCK, _BLOCK), tl.float32)
    for _ in range(tl.load(job + RANKS)):
        scale = from_bfloat16(tl.load(scales + blocks, blocks * _BLOCK < length, other=0))
        packed = tl.load(codes + places, at < length, other=0).to(tl.int32)
        # With its sign extended, a single bit is 0 or -1, which stand for 1 and -1.
        levels = ((packed << (32 - bits - lowest)) >> (32 - bits)) | (bits == 1).to(tl.int32)
        total += levels.to(tl.float32) * (scale * weight)
        scales, codes = scales + stride // 2, codes + stride
    store_values(job, start, at, total, at < length)


@triton.jit
def _fields(job: tl.tensor, start: tl.tensor, bits: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """As `layout.blocks_fields`, from this tile on."""
    codes = pointer(job + PAYLOADS, tl.int8) + 2 * tl.cdiv(tl.load(job + NUMEL), _BLOCK)
    return pointer(job + PAYLOADS, tl.int16) + start // _BLOCK, codes + start // 8 * bits


@triton.jit
def _store_rows(codes: tl.tensor, rows: tl.tensor, present: tl.tensor) -> None:
    at = tl.arange(0, rows.shape[0])[:, None] * rows.shape[1] + tl.arange(0, rows.shape[1])[None, :]
    tl.store(codes + at, rows, present)
