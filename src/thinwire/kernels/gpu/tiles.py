"""Go over one program's entries, which may be of any type and start at any address."""

import triton
import triton.language as tl

from thinwire.kernels.gpu.floats import from_bfloat16, to_bfloat16
from thinwire.kernels.gpu.table import (
    BFLOAT16,
    DTYPE,
    FIRST_TILE,
    FLOAT32,
    NUMEL,
    STATE,
    VALUES,
    VELOCITY,
    find,
    pointer,
)

TILE = tl.constexpr(4096)
"""Entries for one program, as a rule."""

PART = tl.constexpr(1024)
"""Each entry under a mask needs registers for its address, so fewer are taken at once."""


@triton.jit
def over_tile(table: tl.tensor, jobs: tl.tensor, body: tl.constexpr, more: tl.tuple) -> None:
    """Call `body(job, start, length, size, *more)`, for `size` entries of which `length` exist.

    Only a whole tile whose tensors all start on a multiple of four entries goes in one call.
    """
    job, start, length = _find_tile(table, jobs)
    values = tl.load(job + VALUES) * tl.where(tl.load(job + DTYPE) == FLOAT32, 1, 2)
    is_aligned = (values | tl.load(job + STATE) | tl.load(job + VELOCITY)) & 15 == 0
    if is_aligned & (length == TILE):
        body(job, start, tl.full((), TILE, tl.int32), TILE, *more)
    else:
        for done in range(0, length, PART):
            body(job, start + done, length - done, PART, *more)


@triton.jit
def over_parts(table: tl.tensor, jobs: tl.tensor, body: tl.constexpr) -> None:
    """Call `body(job, start, length)` for each `PART`. It suits decoders, which gather bytes."""
    job, start, length = _find_tile(table, jobs)
    for done in range(0, length, PART):
        body(job, start + done, length - done)


@triton.jit
def _find_tile(table: tl.tensor, jobs: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    job, tile = find(table, jobs, FIRST_TILE)
    return job, tile * TILE, tl.minimum(tl.load(job + NUMEL) - tile * TILE, TILE).to(tl.int32)


@triton.jit
def entries(cell: tl.tensor, dtype: tl.constexpr, start: tl.tensor, at: tl.tensor) -> tl.tensor:
    """Addresses. A whole tile's are aligned, so a thread can move four entries at once."""
    first = pointer(cell, dtype) + start
    if at.numel == TILE:
        first = tl.multiple_of(first, dtype.primitive_bitwidth // 2)
    return first + at


@triton.jit
def load_values(
    job: tl.tensor,
    start: tl.tensor,
    at: tl.tensor,
    mask: tl.tensor,
    column: tl.constexpr = VALUES,
    dtype_column: tl.constexpr = DTYPE,
) -> tl.tensor:
    """In float32, and zero outside the mask."""
    dtype = tl.load(job + dtype_column)
    if dtype == FLOAT32:
        values = tl.load(entries(job + column, tl.float32, start, at), mask, other=0.0)
    else:
        values = widen(tl.load(entries(job + column, tl.int16, start, at), mask, other=0), dtype)
    return values


@triton.jit
def store_values(
    job: tl.tensor, start: tl.tensor, at: tl.tensor, values: tl.tensor, mask: tl.tensor
) -> None:
    dtype = tl.load(job + DTYPE)
    if dtype == FLOAT32:
        tl.store(entries(job + VALUES, tl.float32, start, at), values, mask)
    else:
        tl.store(entries(job + VALUES, tl.int16, start, at), narrow(values, dtype), mask)


@triton.jit
def widen(codes: tl.tensor, dtype: tl.tensor) -> tl.tensor:
    """From the bits of either 16-bit float."""
    halves = codes.to(tl.float16, bitcast=True).to(tl.float32)
    return tl.where(dtype == BFLOAT16, from_bfloat16(codes), halves)


@triton.jit
def narrow(values: tl.tensor, dtype: tl.tensor) -> tl.tensor:
    halves = values.to(tl.float16).to(tl.int16, bitcast=True)
    return tl.where(dtype == BFLOAT16, to_bfloat16(values), halves)
