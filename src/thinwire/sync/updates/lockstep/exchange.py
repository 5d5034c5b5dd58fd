"""Send a sample of what each rank has yet to apply. Nothing changes until it is applied."""

from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from thinwire.comm.pipeline import Until
from thinwire.comm.two_stage import TwoStageBuffer
from thinwire.kernels import Normalised, Sampling, layout
from thinwire.sync.context import Context
from thinwire.sync.params import Key, ParamState


class Offer(NamedTuple):
    steps: Normalised
    boost: float
    sampling: Sampling


class Part(NamedTuple):
    """Rows of bytes, for some of a parameter's entries."""

    entries: slice
    sampling: Sampling
    agreed: Tensor
    """Their sum is what all ranks apply, times the number of ranks."""
    sent: Tensor
    received: Tensor
    """What this rank took over from the others, as the owner of these entries."""


Parts = dict[ParamState, list[Part]]


@dataclass(frozen=True, eq=False)
class _Piece:
    param: ParamState
    entries: slice
    sampling: Sampling
    size: int
    owner: int


def gathered(context: Context, offers: Mapping[ParamState, Offer]) -> Generator[Until, None, Parts]:
    channel, pieces = context.channel, [*_cut(offers, 1)]
    sizes = [piece.size for piece in pieces]
    shape = channel.size, layout.aligned(sum(sizes))
    payloads = torch.zeros(shape, dtype=torch.uint8, device=context.device)
    parts = {}
    with context.kernels.together():
        for piece, rows in zip(pieces, payloads[:, : sum(sizes)].split(sizes, dim=1), strict=True):
            _encode(context, offers, piece, rows[:0], rows[channel.rank])
            own = rows[channel.rank, None]
            parts[piece.param] = [Part(piece.entries, piece.sampling, rows, own, rows[:0])]
    yield from channel.gather(payloads)
    return parts


def in_two_stages(
    context: Context, offers: Mapping[ParamState, Offer]
) -> Generator[Until, None, Parts]:
    """An owner adds the others' picks to its residual, and picks again from the same choices."""
    sizes = {piece: piece.size for piece in _cut(offers, context.channel.size)}
    first, second = (TwoStageBuffer(context.channel, sizes, context.device) for _ in range(2))
    with context.kernels.together():
        for piece in first.others:
            _encode(context, offers, piece, first[piece][None][:0], first[piece])
    dealt = yield from first.deal(with_own=False)
    with context.kernels.together():
        for piece, rows in dealt.items():
            _encode(context, offers, piece, rows, second[piece])
    yield from second.share()
    parts: Parts = {param: [] for param in offers}
    for piece in sizes:
        agreed = second[piece][None]
        moved = (agreed, dealt[piece]) if piece in dealt else (first[piece][None], agreed[:0])
        parts[piece.param].append(Part(piece.entries, piece.sampling, agreed, *moved))
    return parts


def _encode(
    context: Context,
    offers: Mapping[ParamState, Offer],
    piece: _Piece,
    received: Tensor,
    payload: Tensor,
) -> None:
    residual = piece.param.flat(Key.RESIDUAL)[piece.entries]
    steps, boost, _ = offers[piece.param]
    context.kernels.encode_sampled(residual, steps, boost, received, piece.sampling, payload)


def _cut(offers: Mapping[ParamState, Offer], owners: int) -> Iterator[_Piece]:
    """Into runs of whole blocks, so that each owner has about as many bytes."""
    total = sum(layout.sampled_size(p.numel, *offer.sampling[:2]) for p, offer in offers.items())
    share, used = layout.ceil_div(total, owners), 0
    for param, (*_, sampling) in offers.items():
        block, record = sampling.ways * layout.GROUP, layout.sampled_size(1, *sampling[:2])
        start = 0
        while start < param.numel:
            owner = used // share
            room = layout.ceil_div((owner + 1) * share - used, record)
            stop = min(start + room * block, param.numel)
            size = layout.ceil_div(stop - start, block) * record
            yield _Piece(param, slice(start, stop), sampling._replace(start=start), size, owner)
            start, used = stop, used + size
