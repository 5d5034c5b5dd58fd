"""Two stages without feedback: each rank combines some slices, and encodes the result again."""

from contextlib import ExitStack

import torch
from torch import Tensor

from thinwire.codecs import KernelCodec
from thinwire.comm.pipeline import Stages
from thinwire.comm.two_stage import TwoStageBuffer
from thinwire.kernels import Feed
from thinwire.sync.context import Context
from thinwire.sync.params import Tensors, as_float32
from thinwire.sync.reducers.codec import CodecReducer
from thinwire.sync.reducers.feedback import ErrorFeedback
from thinwire.sync.reducers.slices import Slice
from thinwire.sync.strategy import Step


class TwoStageReducer(CodecReducer):
    """Nothing catches the second rounding's error, so the codec must be unbiased or a vote."""

    def __init__(self, context: Context, codec: KernelCodec, *, feedback: ErrorFeedback) -> None:
        super().__init__(context, codec, feedback=feedback, collective="all-to-all")

    def reduce(self, tensors: Tensors, step: Step) -> Stages:
        kernels = self.context.kernels
        pieces = [piece for param in tensors for piece in self.slices[param]]
        sizes = {piece: self.codec.size(piece.numel) for piece in pieces}
        buffer = TwoStageBuffer(self.context.channel, sizes, self.context.device)
        for param, grad in tensors.items():
            with self.feedback.feed(param, grad.float(), step) as whole:
                for piece in self.slices[param]:
                    feed = whole.part(piece.entries)
                    self._codec(piece, step, 1).encode(kernels, feed, buffer[piece])

        for piece, rows in (yield from buffer.deal(with_own=True)).items():
            self._combine(piece, step, rows, buffer[piece].zero_())
        yield from buffer.share()

        with ExitStack() as stack:
            outs = {param: stack.enter_context(as_float32(g)) for param, g in tensors.items()}
            for piece in pieces:
                row, out = buffer[piece][None], outs[piece.param][piece.entries]
                self._codec(piece, step, 2).decode(kernels, row, out, self.weight(step, 1))

    def _combine(self, piece: Slice, step: Step, rows: Tensor, payload: Tensor) -> None:
        mean, scratch = payload.new_zeros(2, piece.numel, dtype=torch.float32)
        weight = 1.0 if self.codec.votes else 1 / len(rows)
        self._codec(piece, step, 1).decode(self.context.kernels, rows, mean, weight)
        feed = Feed(grad=mean, residual=scratch, subtracts=False)
        self._codec(piece, step, 2).encode(self.context.kernels, feed, payload)

    def _codec(self, piece: Slice, step: Step, stage: int) -> KernelCodec:
        codec = self.codec if stage == 1 else self.codec.for_sums()
        return codec.on(piece.codec_call(step.index, self.context.channel.rank, stage))
