"""Normalised steps, as the largest of a few entries that all ranks draw alike."""

import torch
from torch import Tensor

from thinwire.kernels import layout
from thinwire.kernels.interface import Factor, Normalised, Sampling
from thinwire.kernels.layout import GROUP
from thinwire.kernels.reference.bits import pack, random_bits, unpack
from thinwire.kernels.reference.fused import in_rows, sum_by_halving

DEAD_ZONE = 0.49
"""A pick below this share of a typical one is nearer to zero than to the block's magnitude."""

LEAST_PICK = 2.0**-60
"""Anything smaller stays unsent, so that no square of a pick underflows."""


def measure(grad: Tensor, columns: int, seed: int, squares: Tensor, sketch: Tensor) -> None:
    each = grad.view(-1, columns).square()
    torch.cat([each.sum(dim=0), each.sum(dim=1)], out=squares)
    flips = random_bits(len(grad), seed, 1, grad.device) > 0
    sketch.copy_(in_rows(torch.where(flips, -grad, grad), layout.SKETCH).sum(dim=0))


def encode_sampled(
    residual: Tensor,
    steps: Normalised,
    boost: float,
    received: Tensor,
    sampling: Sampling,
    payload: Tensor,
) -> None:
    ways, bits = sampling.ways, layout.sampled_bits(sampling.choices)
    total = _in_blocks(_normalised(steps, sampling.start, len(residual)) * boost, ways)
    _add_rows(total, received, 1.0, sampling)
    total += _in_blocks(residual, ways)
    groups = torch.arange(ways, device=total.device)[:, None]
    choices = (groups - _first_choices(total, sampling)) % ways
    # As integers, NaN is the largest, and `max` takes the first of equals.
    sizes = torch.where(choices < sampling.choices, total.abs().view(torch.int32), -1)
    sizes, places = sizes.max(dim=1, keepdim=True)
    sizes = sizes.view(torch.float32)[:, 0]
    typical = sum_by_halving(sizes * sizes) / (sum_by_halving(sizes) + LEAST_PICK)
    is_sent = ~(sizes < (typical * DEAD_ZONE + LEAST_PICK)[:, None])
    means = sum_by_halving(torch.where(is_sent, sizes, 0)) / is_sent.sum(dim=1).clamp(min=1)
    codes = 2 * choices.gather(1, places) + 2 + (total.gather(1, places) < 0)
    packed = payload.new_empty(len(total), 8 * bits)
    pack(torch.where(is_sent, codes[:, 0], 0).int().flatten(), bits, packed.view(-1))
    scales = torch.where(typical.isfinite(), means.bfloat16().view(torch.int16), 0x7FC0)
    payload.copy_(torch.cat([scales[:, None].view(torch.uint8), packed], dim=1).view(-1))


def add_sampled(
    target: Tensor,
    kept: float,
    steps: Normalised | None,
    payloads: Tensor,
    weight: Factor,
    sampling: Sampling,
) -> None:
    numel = len(target)
    added = _normalised(steps, sampling.start, numel) if steps else torch.zeros_like(target)
    total = _in_blocks(added, sampling.ways)
    _add_rows(total, payloads, weight, sampling)
    target.mul_(kept).add_(total.flatten()[:numel])


def _normalised(steps: Normalised, start: int, numel: int) -> Tensor:
    columns, rows = steps.deviations[: steps.columns], steps.deviations[steps.columns :]
    entries = slice(start, start + numel)
    deviations = (rows[:, None] * columns).flatten()[entries] + steps.eps
    return (steps.grad[entries] * steps.gain / deviations).clamp(-steps.limit, steps.limit)


def _in_blocks(flat: Tensor, ways: int) -> Tensor:
    return in_rows(flat, ways * GROUP).view(-1, ways, GROUP)


def _first_choices(blocks: Tensor, sampling: Sampling) -> Tensor:
    lanes, start = len(blocks) * GROUP, sampling.start // sampling.ways
    draws = random_bits(lanes, sampling.seed, 16, blocks.device, start)
    return (draws * sampling.ways >> 16).view(-1, 1, GROUP)


def _add_rows(total: Tensor, payloads: Tensor, weight: Factor, sampling: Sampling) -> None:
    bits, firsts = layout.sampled_bits(sampling.choices), _first_choices(total, sampling)
    for row in payloads:
        records = row.view(len(total), -1)
        scales = (records[:, 0].int() << 16 | records[:, 1].int() << 24).view(torch.float32)
        is_weightless = torch.zeros_like(scales) + weight == 0
        sizes = torch.where(is_weightless, 0, scales * weight)[:, None, None]
        codes = unpack(records[:, 2:].flatten(), bits, len(total) * GROUP).view(-1, 1, GROUP)
        values = torch.where(codes < 2, 0, torch.where(codes & 1 > 0, -sizes, sizes))
        total.scatter_add_(1, ((firsts + (codes >> 1) - 1) % sampling.ways).long(), values)
