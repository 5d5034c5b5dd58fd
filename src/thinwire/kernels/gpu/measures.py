"""A matrix's sums of squares and its sketch, added in an order that depends only on its shape.

Bands of rows and strips of columns cut the matrix into tiles. One launch sums each tile, and a
second adds up the tiles' shares. A sum that lies within one tile goes straight to its place.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from thinwire.kernels import layout
from thinwire.kernels.gpu.floats import random_bits
from thinwire.kernels.gpu.launching import Kernel
from thinwire.kernels.gpu.table import (
    FIRST_TILE,
    NUMEL,
    PAYLOADS,
    SETTING,
    STATE,
    Job,
    column,
    find,
    pointer,
)
from thinwire.kernels.gpu.tiles import load_values

_FIRST_SPAN, _TILES, _COLUMNS, _KEY = map(column, ("first_span", "tiles", "columns", "key"))

_SKETCH = tl.constexpr(layout.SKETCH)
_SIDE = tl.constexpr(128)
"""Of a square tile. Tiles of other shapes have as many entries."""
_AREA = tl.constexpr(_SIDE.value**2)
_CHUNK = tl.constexpr(2048)
"""Entries that a program reads at once."""
_NARROWEST, _NARROW = tl.constexpr(8), tl.constexpr(32)

# A tile's shares: of the sketch, of its columns, and of its rows.
_OF_COLUMNS, _OF_ROWS, _SHARES = (tl.constexpr(layout.SKETCH + n * _SIDE.value) for n in range(3))

_SPAN = tl.constexpr(32)
"""Sums that one program of the second launch adds up."""


class Tiling(NamedTuple):
    width: int
    tiles: int
    spans: int


def tiling(rows: int, columns: int) -> Tiling:
    """A tile is longer than `_SIDE` only where it spans the matrix the other way."""
    if columns <= _NARROW.value:
        width = (_NARROWEST if columns <= _NARROWEST.value else _NARROW).value
    else:
        width = (_CHUNK if rows * _CHUNK.value <= _AREA.value else _SIDE).value
    bands, strips = layout.ceil_div(rows * width, _AREA.value), layout.ceil_div(columns, width)
    shared = layout.SKETCH, columns * (bands > 1), rows * (strips > 1)
    return Tiling(width, bands * strips, sum(layout.ceil_div(n, _SPAN.value) for n in shared))


def measure(table: Tensor, jobs: Sequence[Job]) -> None:
    tiles = sum(job.tiles for job in jobs)
    shares = table.new_empty(tiles * _SHARES.value, dtype=torch.float32)
    _sum_tiles.launch(tiles, table, shares)
    _add_shares.launch(sum(job.spans for job in jobs), table, shares)


@Kernel
def _sum_tiles(table: tl.tensor, jobs: tl.tensor, shares: tl.tensor) -> None:
    job, tile = find(table, jobs, FIRST_TILE)
    own, width = shares + tl.program_id(0).to(tl.int64) * _SHARES, tl.load(job + SETTING)
    if width == _SIDE:
        _sum_squares(job, tile, own, _SIDE)
    elif width == _CHUNK:
        _sum_squares(job, tile, own, _CHUNK)
    elif width == _NARROW:
        _sum_squares(job, tile, own, _NARROW)
    else:
        _sum_squares(job, tile, own, _NARROWEST)
    _sketch(job, tile, own)


@triton.jit
def _sum_squares(job: tl.tensor, tile: tl.tensor, own: tl.tensor, width: tl.constexpr) -> None:
    rows, columns, bands, strips = _shape_of(job)
    band = tile.to(tl.int32) // strips
    top, left = band * (_AREA // width), (tile.to(tl.int32) - band * strips) * width
    squares = pointer(job + STATE, tl.float32)
    of_columns, of_rows = squares + left, squares + columns + top
    if bands > 1:
        of_columns = own + _OF_COLUMNS
    if strips > 1:
        of_rows = own + _OF_ROWS

    down, across = tl.arange(0, _CHUNK // width), tl.arange(0, width)
    at, height = down[:, None] * columns + across[None, :], tl.minimum(rows - top, _AREA // width)
    totals = tl.full((_CHUNK // width, width), 0, tl.float32)
    for done in range(0, height, _CHUNK // width):
        inside = (down[:, None] < height - done) & (across[None, :] < columns - left)
        values = load_values(job, (top + done) * columns + left, at, inside)
        totals += values * values
        tl.store(of_rows + done + down, tl.sum(values * values, 1), down < height - done)
    tl.store(of_columns + across, tl.sum(totals, 0), across < columns - left)


@triton.jit
def _sketch(job: tl.tensor, tile: tl.tensor, own: tl.tensor) -> None:
    """Of a flat run of entries. It lies near the tile, so a cache can serve this second reading."""
    numel, key = tl.load(job + NUMEL), tl.load(job + _KEY).to(tl.int32)
    run = tl.cdiv(numel, tl.load(job + _TILES) * _SKETCH) * _SKETCH
    start, length = tile * run, tl.minimum(numel - tile * run, run).to(tl.int32)
    places = tl.arange(0, _SKETCH)
    at = tl.arange(0, _CHUNK // _SKETCH)[:, None] * _SKETCH + places[None, :]
    totals = tl.full((_CHUNK // _SKETCH, _SKETCH), 0, tl.float32)
    for done in range(0, length, _CHUNK):
        values = load_values(job, start + done, at, at < length - done)
        flips = random_bits(start.to(tl.int32) + done + at, key, 1)
        totals += tl.where(flips > 0, -values, values)
    tl.store(own + places, tl.sum(totals, 0))


@Kernel
def _add_shares(table: tl.tensor, jobs: tl.tensor, shares: tl.tensor) -> None:
    job, span = find(table, jobs, _FIRST_SPAN)
    rows, columns, bands, strips = _shape_of(job)
    shares += tl.load(job + FIRST_TILE) * _SHARES
    squares, width = pointer(job + STATE, tl.float32), tl.load(job + SETTING)
    place = span * _SPAN
    left = place - _SKETCH
    top = left - tl.where(bands > 1, tl.cdiv(columns.to(tl.int64), _SPAN) * _SPAN, 0)
    if left < 0:
        sketch = pointer(job + PAYLOADS, tl.float32)
        _add_up(shares + place, bands * strips, 1, sketch + place, _SPAN)
    elif top < 0:
        first = shares + left // width * _SHARES + _OF_COLUMNS + left % width
        _add_up(first, bands, strips, squares + left, columns - left)
    else:
        height = tl.cast(_AREA, tl.int64) // width
        first = shares + top // height * strips * _SHARES + _OF_ROWS + top % height
        _add_up(first, strips, 1, squares + columns + top, rows - top)


@triton.jit
def _add_up(
    first: tl.tensor, count: tl.tensor, apart: tl.tensor, out: tl.tensor, length: tl.tensor
) -> None:
    """The shares of `count` tiles, which lie so many tiles `apart`."""
    tiles, across = tl.arange(0, _CHUNK // _SPAN)[:, None], tl.arange(0, _SPAN)
    totals = tl.full((_CHUNK // _SPAN, _SPAN), 0, tl.float32)
    for done in range(0, count, _CHUNK // _SPAN):
        inside = (tiles < count - done) & (across[None, :] < length)
        at = (done + tiles) * apart * _SHARES + across[None, :]
        totals += tl.load(first + at, inside, other=0.0)
    tl.store(out + across, tl.sum(totals, 0), across < length)


@triton.jit
def _shape_of(job: tl.tensor) -> tuple[tl.tensor, ...]:
    """Its rows, columns, bands and strips."""
    columns, width = tl.load(job + _COLUMNS).to(tl.int32), tl.load(job + SETTING).to(tl.int32)
    rows, strips = tl.load(job + NUMEL).to(tl.int32) // columns, (columns - 1) // width + 1
    return rows, columns, tl.load(job + _TILES).to(tl.int32) // strips, strips
