"""Each rank sums one share of the slices, encodes those sums with feedback, and all gather them.

A rank then sends under two payloads, however many ranks there are. An owner adds what its peers
sent to its own residual, and encodes that as it would anyway. So the second stage needs no state of
its own, and the owner's gradient is rounded only once.
"""

from collections.abc import Mapping

from torch import Tensor

from thinwire.codecs import Codec
from thinwire.kernels import Feed
from thinwire.kernels.interface import Factor
from thinwire.sync.exchange import Site
from thinwire.sync.pipeline import Stages
from thinwire.sync.slices import Parcel, Slice, zeros_for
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
    parts = {piece: feeds[piece.slot].part(piece.entries) for piece in codecs}
    parcel = Parcel(channel, sizes, site.device)

    def encode(pieces: list[Slice], stage: int) -> None:
        with kernels.together():
            for piece in pieces:
                codec(piece, stage).encode(kernels, parts[piece], parcel[piece])

    def add_peers(dealt: Mapping[Slice, Tensor]) -> None:
        received = zeros_for(dealt, site.device)
        with kernels.together():
            for piece, rows in dealt.items():
                codec(piece, 1).decode(kernels, rows, received[piece], 1.0)
        with kernels.together():
            for piece in dealt:
                if piece.slot.idle:
                    _take_backlog_if_used(piece, received[piece], parts[piece].residual)
                kernels.absorb(received[piece], parts[piece])

    encode(parcel.others, 1)
    dealt = yield from parcel.deal(with_own=False)
    if channel.size > 1:
        add_peers(dealt)
    encode(parcel.own, 2)
    yield from parcel.share()
    with kernels.together():
        for piece in codecs:
            out = outs[piece.slot][piece.entries]
            codec(piece, 2).decode(kernels, parcel[piece][None], out, weight)


def _take_backlog_if_used(piece: Slice, received: Tensor, fresh: Tensor) -> None:
    """An idle owner's backlog holds its peers' gradients, and may go whenever they send more."""
    backlog = piece.slot.flat("residual")[piece.entries]
    taken = backlog * received.any()
    backlog -= taken
    fresh += taken
