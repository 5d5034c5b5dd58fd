"""The largest of every few entries, as its place and its sign."""

import math

import torch
from torch import Tensor

from thinwire.kernels import layout
from thinwire.kernels.interface import OVERFLOW, Drift
from thinwire.kernels.layout import GROUP
from thinwire.kernels.reference.bits import pack, unpack
from thinwire.kernels.reference.fused import in_rows, sum_by_halving


def encode_picks(source: Tensor | Drift, payload: Tensor, ways: int) -> None:
    values = source.unsent() if isinstance(source, Drift) else source
    scales, packed = layout.picks_fields(payload, len(values), ways)
    blocks = in_rows(values, ways * GROUP).view(-1, ways, GROUP)
    # As integers, NaN is the largest, and `max` takes the first of equals.
    sizes, places = blocks.abs().view(torch.int32).max(dim=1)
    sizes = sizes.view(torch.float32)
    negative = blocks.gather(1, places[:, None])[:, 0] < 0
    starts = torch.arange(0, len(values), ways * GROUP, device=values.device)
    means = sum_by_halving(sizes) / (len(values) - starts).clamp(max=GROUP)
    scales.copy_(torch.where(sizes.amax(dim=1) < OVERFLOW, means, math.nan))
    pack((2 * places + negative).int().flatten(), layout.pick_bits(ways), packed)


def add_picks(payloads: Tensor, out: Tensor, weight: float, ways: int) -> None:
    out += _decoded(payloads, len(out), weight, ways)


def settle_picks(
    drift: Drift, sent: Tensor, agreed: Tensor, weight: float, kept: float, ways: int
) -> None:
    numel = len(drift.own)
    left = (
        drift.unsent() - _decoded(sent, numel, 1.0, ways) if len(sent) else drift.own.new_zeros(())
    )
    drift.shared.add_(_decoded(agreed, numel, weight, ways))
    drift.own.copy_(drift.shared + left * kept)


def _decoded(payloads: Tensor, numel: int, weight: float, ways: int) -> Tensor:
    fields = layout.picks_fields(payloads, numel, ways)
    total = payloads.new_zeros(fields[0].shape[1], ways, GROUP, dtype=torch.float32)
    for scales, packed in zip(*fields, strict=True):
        codes = unpack(packed, layout.pick_bits(ways), len(scales) * GROUP).view(-1, 1, GROUP)
        sizes = (scales.float() * weight)[:, None, None]
        total.scatter_add_(1, (codes >> 1).long(), torch.where(codes & 1 > 0, -sizes, sizes))
    return total.flatten()[:numel]
