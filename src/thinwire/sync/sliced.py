"""Two stages without feedback: each rank combines some slices, and encodes the result again."""

from contextlib import ExitStack

import torch
from torch import Tensor

from thinwire.codecs import Codec
from thinwire.kernels import Feed
from thinwire.sync.encoded import Encoded
from thinwire.sync.exchange import Site, Step
from thinwire.sync.memory import Memory
from thinwire.sync.pipeline import Stages
from thinwire.sync.slices import Parcel, Slice
from thinwire.sync.slots import Bucket, as_float32


class Sliced(Encoded):
    """Nothing catches the second rounding's error, so the codec must be unbiased or a vote."""

    def __init__(self, site: Site, codec: Codec, *, memory: Memory) -> None:
        super().__init__(site, codec, memory=memory, collective="all-to-all")

    def run(self, bucket: Bucket, step: Step) -> Stages:
        kernels = self.site.kernels
        pieces = [piece for slot in bucket.grads for piece in self.slices[slot]]
        sizes = {piece: self.codec.size(piece.numel) for piece in pieces}
        parcel = Parcel(self.site.channel, sizes, bucket.buffer.device)
        for slot, grad in bucket.grads.items():
            with self.memory.feed(slot, grad.float(), step) as whole:
                for piece in self.slices[slot]:
                    feed = whole.part(piece.entries)
                    self._codec(piece, step, 1).encode(kernels, feed, parcel[piece])

        for piece, rows in (yield from parcel.deal(with_own=True)).items():
            self._combine(piece, step, rows, parcel[piece].zero_())
        yield from parcel.share()

        with ExitStack() as stack:
            outs = {slot: stack.enter_context(as_float32(g)) for slot, g in bucket.grads.items()}
            for piece in pieces:
                row, out = parcel[piece][None], outs[piece.slot][piece.entries]
                self._codec(piece, step, 2).decode(kernels, row, out, self.weight(step, 1))

    def _combine(self, piece: Slice, step: Step, rows: Tensor, payload: Tensor) -> None:
        mean, scratch = payload.new_zeros(2, piece.numel, dtype=torch.float32)
        weight = 1.0 if self.codec.votes else 1 / len(rows)
        self._codec(piece, step, 1).decode(self.site.kernels, rows, mean, weight)
        feed = Feed(grad=mean, residual=scratch, subtracts=False)
        self._codec(piece, step, 2).encode(self.site.kernels, feed, payload)

    def _codec(self, piece: Slice, step: Step, stage: int) -> Codec:
        codec = self.codec if stage == 1 else self.codec.for_sums()
        return codec.on(piece.occasion(step.index, self.site.channel.rank, stage))
