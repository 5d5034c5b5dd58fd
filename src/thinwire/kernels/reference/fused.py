"""Feedback and encoding in one call: 16-bit floats, blocks of integers, and top-k."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from thinwire.kernels import layout
from thinwire.kernels.interface import OVERFLOW, Factor, Feed
from thinwire.kernels.layout import BLOCK, SEGMENT_BITS, SMALLEST_SCALE


def accumulate(feed: Feed) -> Tensor:
    grad = update = feed.grad * feed.gain
    if momentum := feed.momentum:
        update = momentum.velocity * momentum.carry + grad * momentum.boost
    total = update.add_(feed.residual)
    finite = total.abs() < OVERFLOW
    torch.where(finite, total, feed.residual, out=feed.residual)
    if momentum:
        velocity = momentum.velocity
        torch.where(finite, grad.add_(velocity * momentum.decay), velocity, out=velocity)
    return finite.all()


def absorb(received: Tensor, feed: Feed) -> None:
    finite = accumulate(Feed(grad=received, residual=feed.residual))
    feed.grad[:1].masked_fill_(~finite, math.nan)


def encode_halves(feed: Feed, payload: Tensor, dtype: torch.dtype) -> None:
    total = (feed.grad * feed.gain).add_(feed.residual)
    finite = total.abs() < OVERFLOW
    largest = torch.finfo(dtype).max
    sent = layout.halves_field(payload, total.numel(), dtype)
    sent.copy_(total.clamp(-largest, largest)).masked_fill_(~finite, math.nan)
    torch.where(finite, total.sub_(sent), feed.residual, out=feed.residual)


def decode_halves(payloads: Tensor, out: Tensor, weight: Factor, dtype: torch.dtype) -> None:
    out.zero_()
    for values in layout.halves_field(payloads, out.numel(), dtype):
        out += values.float().mul_(weight)


def encode_blocks(feed: Feed, payload: Tensor, bits: int) -> None:
    numel = feed.grad.numel()
    scales, codes = layout.blocks_fields(payload, numel, bits)
    total = in_rows((feed.grad * feed.gain).add_(feed.residual))
    peak = total.abs().amax(dim=1)
    if bits == 1:
        starts = torch.arange(0, numel, BLOCK, device=total.device)
        scales.copy_(sum_by_halving(total.abs()) / (numel - starts).clamp(max=BLOCK))
        levels = torch.where(total < 0, -1.0, 1.0).float()
    else:
        # Given a plain number, CUDA would multiply by its reciprocal, which rounds differently.
        scales.copy_((peak / peak.new_full((), 2 ** (bits - 1) - 1)).clamp(min=SMALLEST_SCALE))
        levels = (total * scales.float().reciprocal()[:, None]).round_()
    overflowed = ~(peak < OVERFLOW)
    scales.masked_fill_(overflowed, math.nan)
    levels.masked_fill_(overflowed[:, None], 0)
    codes.copy_(_pack(levels.to(torch.int8), bits).flatten()[: codes.numel()])
    unsent = total.sub_(levels.mul_(scales[:, None])).flatten()[:numel]
    torch.where(unsent.isnan(), feed.residual, unsent, out=feed.residual)


def decode_blocks(payloads: Tensor, out: Tensor, weight: Factor, bits: int) -> None:
    out.zero_()
    for scales, codes in zip(*layout.blocks_fields(payloads, out.numel(), bits), strict=True):
        values = _unpack(codes, bits) * (scales.float() * weight)[:, None]
        out += values.flatten()[: out.numel()]


def encode_sparse(feed: Feed, payload: Tensor, count: int) -> None:
    ends, offsets, values = layout.sparse_fields(payload, feed.grad.numel(), count)
    finite = accumulate(feed)
    feed.grad.zero_()
    positions = _largest(feed.residual.abs(), count)
    write_positions(positions, ends, offsets)
    chosen = feed.residual[positions]
    values.copy_(chosen)
    feed.residual[positions] = chosen - values
    values[:1].masked_fill_(~finite, math.nan)
    if feed.momentum and feed.momentum.masking:
        feed.momentum.velocity.index_fill_(0, positions, 0)


def decode_sparse(payloads: Tensor, out: Tensor, weight: Factor, count: int) -> None:
    fields = layout.sparse_fields(payloads, out.numel(), count)
    # One rank's positions are distinct, so a rank at a time fixes the order of summation.
    for ends, offsets, values in zip(*fields, strict=True):
        out.index_add_(0, read_positions(ends, offsets), values.float() * weight)


def write_positions(positions: Tensor, ends: Tensor, offsets: Tensor) -> None:
    segments = torch.arange(len(ends), device=positions.device)
    ends.copy_(torch.searchsorted(positions >> SEGMENT_BITS, segments, right=True))
    offsets.copy_(positions)  # Narrowing keeps the low bits.


def read_positions(ends: Tensor, offsets: Tensor) -> Tensor:
    entries = torch.arange(len(offsets), dtype=torch.int32, device=offsets.device)
    segments = torch.searchsorted(ends, entries, right=True)
    return (segments << SEGMENT_BITS) | (offsets.long() & 0xFFFF)


def _largest(magnitudes: Tensor, count: int) -> Tensor:
    """Ascending positions of the largest entries. `topk` alone breaks ties as it likes."""
    threshold = magnitudes.topk(count, sorted=False).values.min()
    above, tied = magnitudes > threshold, magnitudes == threshold
    chosen = above | (tied & (tied.cumsum(0, dtype=torch.int32) <= count - above.sum()))
    ordinals = torch.arange(1, count + 1, dtype=torch.int32, device=magnitudes.device)
    return torch.searchsorted(chosen.cumsum(0, dtype=torch.int32), ordinals)


def in_rows(flat: Tensor, width: int = BLOCK) -> Tensor:
    if missing := -flat.numel() % width:
        flat = pad(flat, (0, missing))
    return flat.view(-1, width)


def sum_by_halving(rows: Tensor) -> Tensor:
    """Row sums in an order that every device and back end can reproduce."""
    while rows.shape[1] > 1:
        left, right = rows.chunk(2, dim=1)
        rows = left + right
    return rows[:, 0]


def _pack(levels: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return levels
    if bits == 4:
        low, high = levels.chunk(2, dim=1)
        return (low & 0xF) | (high << 4)
    shifts = torch.arange(8, dtype=torch.int8, device=levels.device)
    return ((levels < 0).to(torch.int8).view(-1, 8) << shifts).sum(dim=1, dtype=torch.int8)


def _unpack(codes: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return in_rows(codes)
    if bits == 4:
        pairs = codes.view(-1, BLOCK // 2)
        return torch.cat([(pairs << 4) >> 4, pairs >> 4], dim=1)
    shifts = torch.arange(8, dtype=torch.int8, device=codes.device)
    return (1 - 2 * ((codes[:, None] >> shifts) & 1)).view(-1, BLOCK)
