"""The largest of every few entries, as its place and its sign."""

import triton
import triton.language as tl

from thinwire.kernels import layout
from thinwire.kernels.gpu.floats import (
    NAN_BITS,
    OVERFLOW_BITS,
    from_bfloat16,
    magnitude_bits,
    pack_bits,
    sum_by_halving,
    to_bfloat16,
)
from thinwire.kernels.gpu.launching import Kernel
from thinwire.kernels.gpu.table import (
    FACTOR,
    FIRST_TILE,
    NUMEL,
    PAYLOADS,
    RANKS,
    SETTING,
    STATE,
    STRIDE,
    column,
    find,
    pointer,
    scalar,
)
from thinwire.kernels.gpu.tiles import PART, entries, load_values, over_parts, store_values

_SENT, _KEPT = map(column, ("sent", "kept"))

BLOCKS = tl.constexpr(16)
"""That one program encodes."""

_GROUP = tl.constexpr(layout.GROUP)
_HALVINGS = tl.constexpr(layout.GROUP.bit_length() - 1)
_GROUPS = tl.constexpr(PART.value // layout.GROUP)


@Kernel
def encode(table: tl.tensor, jobs: tl.tensor) -> None:
    job, tile = find(table, jobs, FIRST_TILE)
    bits = tl.load(job + SETTING).to(tl.int32)
    width, blocks = (1 << (bits - 1)) * _GROUP, tl.arange(0, BLOCKS)[:, None]
    start = tile * width * BLOCKS
    length = tl.minimum(tl.load(job + NUMEL) - start, width * BLOCKS).to(tl.int32)
    shared, is_drift = pointer(job + STATE, tl.float32) + start, tl.load(job + STATE) != 0

    sizes, codes = tl.full((BLOCKS, _GROUP), -1, tl.int32), tl.zeros((BLOCKS, _GROUP), tl.int32)
    for way in range(1 << (bits - 1)):
        at = blocks * width + way * _GROUP + tl.arange(0, _GROUP)[None, :]
        base = tl.load(shared + at, (at < length) & is_drift, other=0.0)
        values = load_values(job, start, at, at < length) - base
        size = magnitude_bits(values)
        codes = tl.where(size > sizes, 2 * way + (values < 0).to(tl.int32), codes)
        sizes = tl.maximum(size, sizes)

    present, lanes = blocks * width < length, tl.minimum(length - blocks * width, _GROUP)
    sums = sum_by_halving(sizes.to(tl.float32, bitcast=True), _HALVINGS)
    scale = to_bfloat16(tl.div_rn(sums, lanes.to(tl.float32)))
    finite = tl.max(sizes, 1, keep_dims=True) < OVERFLOW_BITS
    scales, planes = _fields(job, tl.load(job + PAYLOADS), tile * BLOCKS)
    tl.store(scales + blocks, tl.where(finite, scale, NAN_BITS), present)
    for bit in range(bits):
        at = (blocks * bits + bit) * 8 + tl.arange(0, 8)[None, :]
        tl.store(planes + at, pack_bits((codes >> bit) & 1), present)


@Kernel
def add(table: tl.tensor, jobs: tl.tensor) -> None:
    over_parts(table, jobs, _add)


@triton.jit
def _add(job: tl.tensor, start: tl.tensor, length: tl.tensor) -> None:
    at = _in_groups()
    total = load_values(job, start, at, at < length) + _agreed(job, start, length)
    store_values(job, start, at, total, at < length)


@Kernel
def settle(table: tl.tensor, jobs: tl.tensor) -> None:
    over_parts(table, jobs, _settle)


@triton.jit
def _settle(job: tl.tensor, start: tl.tensor, length: tl.tensor) -> None:
    at, sent = _in_groups(), tl.load(job + _SENT)
    shared = entries(job + STATE, tl.float32, start, at)
    weights = tl.load(shared, at < length, other=0.0)
    left = tl.zeros_like(weights)
    if sent != 0:
        unsent = load_values(job, start, at, at < length) - weights
        left = unsent - _decoded(job, sent, start, length, 1.0)
    weights += _agreed(job, start, length)
    tl.store(shared, weights, at < length)
    store_values(job, start, at, weights + left * scalar(job + _KEPT), at < length)


@triton.jit
def _in_groups() -> tl.tensor:
    return tl.arange(0, _GROUPS)[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]


@triton.jit
def _agreed(job: tl.tensor, start: tl.tensor, length: tl.tensor) -> tl.tensor:
    row, weight = tl.load(job + PAYLOADS), scalar(job + FACTOR)
    total = tl.zeros((_GROUPS, _GROUP), tl.float32)
    for _ in range(tl.load(job + RANKS)):
        total += _decoded(job, row, start, length, weight)
        row += tl.load(job + STRIDE)
    return total


@triton.jit
def _decoded(
    job: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    weight: tl.tensor,
) -> tl.tensor:
    """One rank's picks among these entries."""
    bits, first = tl.load(job + SETTING).to(tl.int32), (start // _GROUP).to(tl.int32)
    groups, lanes = first + tl.arange(0, _GROUPS)[:, None], tl.arange(0, _GROUP)[None, :]
    blocks, present = groups >> (bits - 1), (groups - first) * _GROUP < length
    scales, planes = _fields(job, row, 0)
    codes = tl.zeros((_GROUPS, _GROUP), tl.int32)
    for bit in range(bits):
        words = planes.to(tl.pointer_type(tl.int32)) + (blocks * bits + bit) * 2
        low, high = tl.load(words, present, other=0), tl.load(words + 1, present, other=0)
        codes |= ((tl.where(lanes < 32, low, high) >> (lanes & 31)) & 1) << bit
    scale = from_bfloat16(tl.load(scales + blocks, present, other=0)) * weight
    is_picked = codes >> 1 == groups - (blocks << (bits - 1))
    return tl.where(is_picked, tl.where(codes & 1 > 0, -scale, scale), 0.0)


@triton.jit
def _fields(job: tl.tensor, row: tl.tensor, block: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """As `layout.picks_fields`, from this block on."""
    bits = tl.load(job + SETTING)
    blocks = tl.cdiv(tl.load(job + NUMEL), (1 << (bits - 1)) * _GROUP)
    planes = row + tl.cdiv(blocks, 2) * 4 + block * bits * 8
    return row.to(tl.pointer_type(tl.int16)) + block, planes.to(tl.pointer_type(tl.int8))
