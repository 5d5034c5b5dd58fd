"""Each rank sums one share of the slices, encodes those sums with feedback, and all gather them.

A rank then sends under two payloads, however many ranks there are. An owner adds what its peers
sent to its own residual, and encodes that as it would anyway. So the second stage needs no state of
its own, and the owner's gradient is rounded only once.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from thinwire.codecs import Codec
from thinwire.kernels import Feed
from thinwire.kernels.interface import Factor
from thinwire.sync.exchange import Site
from thinwire.sync.pipeline import Stages
from thinwire.sync.slices import Parcel, Slice
from thinwire.sync.slots import Slot


def exchange_in_two_stages(
    site: Site,
    codecs: Mapping[Slice, Codec],
    feeds: Mapping[Slot, Feed],
    outs: Mapping[Slot, Tensor],
    step: int,
    weight: Factor,
) -> Stages:
    """Write `weight` times the sum over ranks to `outs`."""
    kernels, channel = site.kernels, site.channel

    def codec(piece: Slice, stage: int) -> Codec:
        return codecs[piece].on(piece.occasion(step, channel.rank, stage))

    sizes = {piece: each.size(piece.numel) for piece, each in codecs.items()}
    parcel = Parcel(channel, sizes, next(iter(outs.values())).device)
    for piece in parcel.others:
        codec(piece, 1).encode(kernels, feeds[piece.slot].part(piece.entries), parcel[piece])

    for piece, rows in (yield from parcel.deal(with_own=False)).items():
        feed = feeds[piece.slot].part(piece.entries)
        if len(rows):
            received = torch.zeros_like(feed.residual)
            codec(piece, 1).decode(kernels, rows, received, 1.0)
            if piece.slot.idle:
                _take_backlog_if_used(piece, received, feed.residual)
            finite = kernels.accumulate(Feed(grad=received, residual=feed.residual))
            feed.grad[:1].masked_fill_(~finite, math.nan)
        codec(piece, 2).encode(kernels, feed, parcel[piece])

    yield from parcel.share()
    for piece in codecs:
        codec(piece, 2).decode(
            kernels, parcel[piece][None], outs[piece.slot][piece.entries], weight
        )


def _take_backlog_if_used(piece: Slice, received: Tensor, fresh: Tensor) -> None:
    """An idle owner's backlog holds its peers' gradients, and may go whenever they send more."""
    backlog = piece.slot.flat("residual")[piece.entries]
    taken = backlog * received.any()
    backlog -= taken
    fresh += taken
