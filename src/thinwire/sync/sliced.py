"""All-to-all: each rank combines one slice of every tensor, encodes it again, and shares that.

A rank then sends about two payloads, however many ranks there are.
"""

import dataclasses
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor

from thinwire.codecs import Codec, Occasion
from thinwire.kernels import Feed
from thinwire.kernels.layout import BLOCK, ceil_div
from thinwire.sync.encoded import Encoded, as_float32, spans
from thinwire.sync.exchange import Site, Step
from thinwire.sync.memory import Memory
from thinwire.sync.pipeline import Stages
from thinwire.sync.slots import Bucket, Slot


@dataclass(frozen=True)
class _Slice:
    slot: Slot
    entries: slice
    owner: int

    @property
    def numel(self) -> int:
        return self.entries.stop - self.entries.start


class Sliced(Encoded):
    """Nothing catches the second rounding's error, so the codec must be unbiased or a vote."""

    def __init__(self, site: Site, codec: Codec, *, memory: Memory) -> None:
        super().__init__(site, codec, memory=memory, collective="all-to-all")
        ranks = site.channel.size
        self._slices: dict[Slot, list[_Slice]] = {}
        for number, slot in enumerate(site.slots):
            width = ceil_div(slot.numel, ranks * BLOCK) * BLOCK
            # Owners take turns, or rank 0 would have all of the small tensors.
            self._slices[slot] = [
                _Slice(slot, slice(start, min(start + width, slot.numel)), (number + index) % ranks)
                for index, start in enumerate(range(0, slot.numel, width))
            ]

    def run(self, bucket: Bucket, step: Step) -> Stages:
        channel, kernels = self.site.channel, self.site.kernels
        pieces = [piece for slot in bucket.grads for piece in self._slices[slot]]
        owned = [[p for p in pieces if p.owner == rank] for rank in range(channel.size)]
        sizes = [[self.codec.size(piece.numel) for piece in each] for each in owned]
        shares = [sum(each) for each in sizes]
        ordered = [id(piece) for each in owned for piece in each]
        places = dict(zip(ordered, spans([size for each in sizes for size in each]), strict=True))

        payload = bucket.buffer.new_zeros(sum(shares), dtype=torch.uint8)
        for slot, grad in bucket.grads.items():
            with self.memory.feed(slot, grad, step) as whole:
                for piece in self._slices[slot]:
                    grad, residual = whole.grad[piece.entries], whole.residual[piece.entries]
                    feed = dataclasses.replace(whole, grad=grad, residual=residual)
                    self._codec(piece, step, 1).encode(kernels, feed, payload[places[id(piece)]])
        rows = yield from channel.deal(payload, shares)

        own = torch.zeros_like(rows[0])
        for piece, span in zip(owned[channel.rank], spans(sizes[channel.rank]), strict=True):
            self._combine(piece, step, rows[:, span], own[span])
        del rows
        payload = yield from channel.gather_uneven(own, shares)

        with ExitStack() as stack:
            outs = {slot: stack.enter_context(as_float32(g)) for slot, g in bucket.grads.items()}
            for piece in pieces:
                row, out = payload[None, places[id(piece)]], outs[piece.slot][piece.entries]
                self._codec(piece, step, 2).decode(kernels, row, out, self.weight(step, 1))

    def _combine(self, piece: _Slice, step: Step, rows: Tensor, payload: Tensor) -> None:
        mean, scratch = rows.new_zeros(2, piece.numel, dtype=torch.float32)
        weight = 1.0 if self.codec.votes else 1 / len(rows)
        self._codec(piece, step, 1).decode(self.site.kernels, rows, mean, weight)
        feed = Feed(grad=mean, residual=scratch, subtracts=False)
        self._codec(piece, step, 2).encode(self.site.kernels, feed, payload)

    def _codec(self, piece: _Slice, step: Step, stage: int) -> Codec:
        name = f"{piece.slot.name}/{piece.owner}/{stage}"
        occasion = Occasion(name, step.index, self.site.channel.rank)
        if stage == 1:
            return self.codec.on(occasion._replace(absent=piece.slot.absent))
        return self.codec.for_sums().on(occasion)
