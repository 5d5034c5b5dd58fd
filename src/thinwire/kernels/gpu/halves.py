"""16-bit floats, and feedback alone."""

import triton
import triton.language as tl

from thinwire.kernels.gpu.floats import NAN_BITS, OVERFLOW_BITS, from_bfloat16, magnitude_bits
from thinwire.kernels.gpu.launching import Kernel
from thinwire.kernels.gpu.table import (
    FACTOR,
    FLOAT16,
    PAYLOADS,
    RANKS,
    SETTING,
    STATE,
    STRIDE,
    pointer,
    scalar,
)
from thinwire.kernels.gpu.tiles import entries, load_values, narrow, over_tile, store_values, widen

_LARGEST_HALF = tl.constexpr(65504.0)
_NAN_HALF = tl.constexpr(0x7E00)


@Kernel
def absorb(table: tl.tensor, jobs: tl.tensor) -> None:
    over_tile(table, jobs, _absorb, ())


@triton.jit
def _absorb(job: tl.tensor, start: tl.tensor, length: tl.tensor, size: tl.constexpr) -> None:
    at = tl.arange(0, size)
    residual = entries(job + STATE, tl.float32, start, at)
    received = pointer(job + PAYLOADS, tl.float32) + start + at
    before = tl.load(residual, at < length, other=0.0)
    total = tl.load(received, at < length, other=0.0) + before
    sizes = magnitude_bits(total)
    tl.store(residual, tl.where(sizes < OVERFLOW_BITS, total, before), at < length)
    alarm = from_bfloat16(tl.full((), NAN_BITS, tl.int16))
    store_values(job, 0, tl.arange(0, 1), alarm, tl.max(sizes) >= OVERFLOW_BITS)


@Kernel
def encode_halves(table: tl.tensor, jobs: tl.tensor) -> None:
    over_tile(table, jobs, _encode_halves, ())


@triton.jit
def _encode_halves(job: tl.tensor, start: tl.tensor, length: tl.tensor, size: tl.constexpr) -> None:
    at, dtype = tl.arange(0, size), tl.load(job + SETTING)
    inside, residual = at < length, entries(job + STATE, tl.float32, start, at)
    before = tl.load(residual, inside, other=0.0)
    total = before + load_values(job, start, at, inside) * scalar(job + FACTOR)

    finite = magnitude_bits(total) < OVERFLOW_BITS
    saturated = tl.minimum(tl.maximum(total, -_LARGEST_HALF), _LARGEST_HALF)
    codes = narrow(tl.where(dtype == FLOAT16, saturated, total), dtype)
    alarm = tl.where(dtype == FLOAT16, _NAN_HALF, NAN_BITS).to(tl.int16)
    tl.store(pointer(job + PAYLOADS, tl.int16) + start + at, tl.where(finite, codes, alarm), inside)
    tl.store(residual, tl.where(finite, total - widen(codes, dtype), before), inside)


@Kernel
def decode_halves(table: tl.tensor, jobs: tl.tensor) -> None:
    over_tile(table, jobs, _decode_halves, ())


@triton.jit
def _decode_halves(job: tl.tensor, start: tl.tensor, length: tl.tensor, size: tl.constexpr) -> None:
    at, dtype, weight = tl.arange(0, size), tl.load(job + SETTING), scalar(job + FACTOR)
    row, stride = pointer(job + PAYLOADS, tl.int16) + start, tl.load(job + STRIDE) // 2
    total = tl.zeros((size,), tl.float32)
    for _ in range(tl.load(job + RANKS)):
        total += widen(tl.load(row + at, at < length, other=0), dtype) * weight
        row += stride
    store_values(job, start, at, total, at < length)
