"""Exact top-k in one pass over memory, and its decoding.

The pass that updates momentum and residual also notes the peak of each run of 32 entries. At
least k entries reach the k-th largest peak, so the top k lie in the runs that reach it. Those are
listed, and only they are read again.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from thinwire.kernels import layout
from thinwire.kernels.gpu.floats import (
    NAN_BITS,
    OVERFLOW_BITS,
    from_bfloat16,
    magnitude_bits,
    to_bfloat16,
)
from thinwire.kernels.gpu.launching import Kernel
from thinwire.kernels.gpu.selection import (
    BINS,
    CHUNK,
    FIRST_SPAN,
    MOST_SPANS,
    before_span,
    count_by_digit,
    narrowed,
    span_of,
)
from thinwire.kernels.gpu.table import (
    DTYPE,
    FACTOR,
    FIRST_TILE,
    FLOAT32,
    NUMEL,
    PAYLOADS,
    RANKS,
    SETTING,
    STATE,
    STRIDE,
    VELOCITY,
    WIDTH,
    Job,
    column,
    find,
    pointer,
    scalar,
)
from thinwire.kernels.gpu.tiles import TILE, entries, load_values, over_tile, store_values

_DECAY, _CARRY, _BOOST, _MASKING = map(column, ("decay", "carry", "boost", "masking"))

SEGMENT = tl.constexpr(1 << layout.SEGMENT_BITS)
_RUN = tl.constexpr(32)
_RUNS = tl.constexpr(TILE.value // _RUN.value)

_PEAK_DIGITS, _ENTRY_DIGITS = tl.constexpr(2), tl.constexpr(4)
"""Listing a few runs too many does no harm, so two digits of the peaks are enough."""

# A job's notes: the totals of each round, how many runs are listed, and whether it overflowed.
_ROUNDS = _PEAK_DIGITS.value + _ENTRY_DIGITS.value
_LISTED, _OVERFLOWED, _NOTES = (tl.constexpr(_ROUNDS * BINS.value + n) for n in range(3))

_CLEAR, _ADD, _COPY_OUT = map(tl.constexpr, range(3))
_ENTRIES_AT_ONCE = tl.constexpr(256)


def spans_for(numel: int, count: int) -> int:
    keys = max(layout.ceil_div(numel, _RUN.value), min(count * _RUN.value, numel))
    return min(layout.ceil_div(keys, CHUNK.value), MOST_SPANS.value)


def encode(table: Tensor, jobs: Sequence[Job]) -> None:
    tiles, spans = sum(job.tiles for job in jobs), sum(job.spans for job in jobs)
    notes = table.new_zeros(len(jobs) * _NOTES.value, dtype=torch.int32)
    peaks, listed = (notes.new_empty(tiles * _RUNS.value) for _ in range(2))
    counts = notes.new_empty(spans * BINS.value)
    _feed.launch(tiles, table, notes, peaks)
    for round_ in range(_ROUNDS):
        if round_ == _PEAK_DIGITS.value:
            _list_runs.launch(spans, table, notes, peaks, listed, counts)
        _tally.launch(spans, table, notes, peaks, listed, counts, round_)
    _send.launch(spans, table, notes, listed, counts)


@Kernel
def _feed(table: tl.tensor, jobs: tl.tensor, notes: tl.tensor, peaks: tl.tensor) -> None:
    over_tile(table, jobs, _feed_entries, (table, notes, peaks))


@triton.jit
def _feed_entries(
    job: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    size: tl.constexpr,
    table: tl.tensor,
    notes: tl.tensor,
    peaks: tl.tensor,
) -> None:
    runs = tl.arange(0, size // _RUN)
    at = runs[:, None] * _RUN + tl.arange(0, _RUN)[None, :]
    inside, has_momentum = at < length, tl.load(job + VELOCITY) != 0
    residual = entries(job + STATE, tl.float32, start, at)
    velocity = entries(job + VELOCITY, tl.float32, start, at)
    before = tl.load(residual, inside, other=0.0)
    speed = tl.load(velocity, inside & has_momentum, other=0.0)
    grad = load_values(job, start, at, inside) * scalar(job + FACTOR)

    total = speed * scalar(job + _CARRY) + grad * scalar(job + _BOOST) + before
    finite = magnitude_bits(total) < OVERFLOW_BITS
    # Under a mask that varies by entry, a thread could not store four at once.
    tl.store(residual, tl.where(finite, total, before), inside)
    tl.store(
        velocity,
        tl.where(finite, speed * scalar(job + _DECAY) + grad, speed),
        inside & has_momentum,
    )
    overflowed = tl.max((inside & ~finite).to(tl.int32))
    tl.store(_notes_of(table, job, notes) + _OVERFLOWED, 1, overflowed > 0)

    # A segment's last run is always listed, so that `_send` passes by each segment's end.
    ends = start + (runs + 1) * _RUN
    is_last = (ends % SEGMENT == 0) | (ends >= tl.load(job + NUMEL))
    highest = tl.max(magnitude_bits(tl.where(finite, total, before)), 1)
    own = peaks + tl.load(job + FIRST_TILE) * _RUNS + start // _RUN
    tl.store(own + runs, tl.where(is_last, 0x7FFFFFFF, highest))
    tl.debug_barrier()  # Nothing else says that the gradient has been read.
    store_values(job, start, at, tl.zeros_like(total), inside)


@Kernel
def _tally(
    table: tl.tensor,
    jobs: tl.tensor,
    notes: tl.tensor,
    peaks: tl.tensor,
    listed: tl.tensor,
    counts: tl.tensor,
    round_: tl.tensor,
) -> None:
    job, span = find(table, jobs, FIRST_SPAN)
    notes, first_run = _notes_of(table, job, notes), tl.load(job + FIRST_TILE) * _RUNS
    is_of_peaks = round_ < _PEAK_DIGITS
    digit = tl.where(is_of_peaks, round_, round_ - _PEAK_DIGITS)
    runs, wanted_runs = _runs_of(job)
    keys = tl.where(is_of_peaks, runs, tl.load(notes + _LISTED).to(tl.int64) * _RUN)
    wanted = tl.where(is_of_peaks, wanted_runs, tl.load(job + SETTING))
    floor, _ = narrowed(notes + (round_ - digit) * BINS, digit, wanted)

    begin, end = span_of(job, span, keys)
    found = tl.zeros((BINS,), tl.int32)
    for start in range(begin, end, CHUNK):
        index = start + tl.arange(0, CHUNK)
        if is_of_peaks:
            sizes = tl.load(peaks + first_run + index, index < end, other=-1)
        else:
            sizes = _candidates(job, listed + first_run, index, end)[2]
        found += count_by_digit(sizes, floor, digit)
    bins, reaching = tl.arange(0, BINS), tl.sum(found) - tl.cumsum(found) + found
    tl.store(counts + tl.program_id(0) * BINS + bins, reaching)
    tl.atomic_add(notes + round_ * BINS + bins, reaching, reaching > 0, sem="relaxed")


@Kernel
def _list_runs(
    table: tl.tensor,
    jobs: tl.tensor,
    notes: tl.tensor,
    peaks: tl.tensor,
    listed: tl.tensor,
    counts: tl.tensor,
) -> None:
    job, span = find(table, jobs, FIRST_SPAN)
    notes, first_run = _notes_of(table, job, notes), tl.load(job + FIRST_TILE) * _RUNS
    runs, wanted = _runs_of(job)
    floor, last = narrowed(notes, _PEAK_DIGITS, wanted)
    tl.store(notes + _LISTED, tl.load(notes + (_PEAK_DIGITS - 1) * BINS + last), span == 0)

    begin, end = span_of(job, span, runs)
    found = before_span(counts + last, span)
    for start in range(begin, end, CHUNK):
        index = start + tl.arange(0, CHUNK)
        hits = (tl.load(peaks + first_run + index, index < end, other=-1) >= floor).to(tl.int32)
        tl.store(listed + first_run + found + tl.cumsum(hits) - 1, index.to(tl.int32), hits > 0)
        found += tl.sum(hits)


@Kernel
def _send(
    table: tl.tensor, jobs: tl.tensor, notes: tl.tensor, listed: tl.tensor, counts: tl.tensor
) -> None:
    job, span = find(table, jobs, FIRST_SPAN)
    notes, first_run = _notes_of(table, job, notes), tl.load(job + FIRST_TILE) * _RUNS
    count, numel = tl.load(job + SETTING), tl.load(job + NUMEL)
    least, last = narrowed(notes + _PEAK_DIGITS * BINS, _ENTRY_DIGITS, count)
    last_totals = notes + (_PEAK_DIGITS + _ENTRY_DIGITS - 1) * BINS
    room_for_ties = (count - tl.load(last_totals + last + 1)).to(tl.int32)
    larger = before_span(counts + last + 1, span)
    ties = before_span(counts + last, span) - larger

    ends, offsets, values = _fields(job, 0)
    residual, velocity = pointer(job + STATE, tl.float32), pointer(job + VELOCITY, tl.float32)
    is_masking, overflowed = tl.load(job + _MASKING) != 0, tl.load(notes + _OVERFLOWED) != 0
    begin, end = span_of(job, span, tl.load(notes + _LISTED).to(tl.int64) * _RUN)
    for start in range(begin, end, CHUNK):
        index = start + tl.arange(0, CHUNK)
        positions, totals, sizes = _candidates(job, listed + first_run, index, end)
        is_larger, is_tied = (sizes > least).to(tl.int32), (sizes == least).to(tl.int32)
        ties_so_far = ties + tl.cumsum(is_tied)
        so_far = larger + tl.cumsum(is_larger) + tl.minimum(ties_so_far, room_for_ties)
        chosen = (sizes > least) | ((sizes == least) & (ties_so_far <= room_for_ties))
        larger, ties = larger + tl.sum(is_larger), ties + tl.sum(is_tied)

        codes = to_bfloat16(totals)
        tl.store(offsets + so_far - 1, positions.to(tl.int16), chosen)
        tl.store(values + so_far - 1, tl.where(overflowed & (so_far == 1), NAN_BITS, codes), chosen)
        tl.store(residual + positions, totals - from_bfloat16(codes), chosen)
        tl.store(velocity + positions, 0.0, chosen & is_masking)
        is_last = ((positions + 1) % SEGMENT == 0) | (positions + 1 == numel)
        tl.store(ends + positions // SEGMENT, so_far, is_last & (sizes >= 0))


@Kernel
def decode(table: tl.tensor, jobs: tl.tensor) -> None:
    """One program owns each segment and adds rank after rank, so no sum's order can vary.

    A 16-bit gradient is summed in float32 scratch, of which only the entries sent are touched.
    """
    job, segment = find(table, jobs, FIRST_TILE)
    is_narrow = tl.load(job + DTYPE) != FLOAT32
    if is_narrow:
        _visit(job, segment, _CLEAR)
    _visit(job, segment, _ADD)
    if is_narrow:
        _visit(job, segment, _COPY_OUT)


@triton.jit
def _visit(job: tl.tensor, segment: tl.tensor, action: tl.constexpr) -> None:
    first, weight = segment * SEGMENT, scalar(job + FACTOR)
    totals, length = pointer(job + STATE, tl.float32) + first, tl.load(job + NUMEL) - first
    for rank in range(tl.load(job + RANKS)):
        ends, offsets, values = _fields(job, rank)
        # Bounds are checked: peers wrote these.
        begin = tl.maximum(tl.load(ends + segment - 1, segment > 0, other=0), 0)
        end = tl.minimum(tl.load(ends + segment), tl.load(job + SETTING))
        for start in range(begin.to(tl.int64), end, _ENTRIES_AT_ONCE):
            index = start + tl.arange(0, _ENTRIES_AT_ONCE)
            at = tl.load(offsets + index, index < end, other=0).to(tl.int32) & 0xFFFF
            valid = (index < end) & (at < length)
            if action == _CLEAR:
                tl.store(totals + at, 0.0, valid)
            elif action == _ADD:
                share = from_bfloat16(tl.load(values + index, valid, other=0)) * weight
                tl.store(totals + at, tl.load(totals + at, valid, other=0.0) + share, valid)
            else:
                store_values(job, first, at, tl.load(totals + at, valid, other=0.0), valid)
        tl.debug_barrier()  # The next rank may send the same entry, to another thread.


@triton.jit
def _notes_of(table: tl.tensor, job: tl.tensor, notes: tl.tensor) -> tl.tensor:
    return notes + (job.to(tl.int64) - table.to(tl.int64)) // (8 * WIDTH) * _NOTES


@triton.jit
def _runs_of(job: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """How many there are, and how many to list: k, and the last of each segment."""
    numel = tl.load(job + NUMEL)
    runs = tl.cdiv(numel, _RUN)
    return runs, tl.minimum(tl.load(job + SETTING) + tl.cdiv(numel, SEGMENT), runs)


@triton.jit
def _candidates(
    job: tl.tensor, listed: tl.tensor, index: tl.tensor, end: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Entries of the listed runs: positions, values, and sizes, which are -1 past the end."""
    runs = tl.load(listed + index // _RUN, index < end, other=0)
    positions = runs.to(tl.int64) * _RUN + index % _RUN
    valid = (index < end) & (positions < tl.load(job + NUMEL))
    totals = tl.load(pointer(job + STATE, tl.float32) + positions, valid, other=0.0)
    return positions, totals, tl.where(valid, magnitude_bits(totals), -1)


@triton.jit
def _fields(job: tl.tensor, rank: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """As `layout.sparse_fields`."""
    row = tl.load(job + PAYLOADS) + rank * tl.load(job + STRIDE)
    offsets = (row + 4 * tl.cdiv(tl.load(job + NUMEL), SEGMENT)).to(tl.pointer_type(tl.int16))
    return row.to(tl.pointer_type(tl.int32)), offsets, offsets + tl.load(job + SETTING)
