"""A codec with error feedback: encode, gather, decode."""

import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from thinwire.codecs import Blocks, Halves, KernelCodec
from thinwire.comm.costs import Collective, Traffic, cheapest, traffic_of
from thinwire.comm.pipeline import Stages
from thinwire.kernels import Feed, Momentum
from thinwire.kernels.interface import Factor
from thinwire.sync.context import Context
from thinwire.sync.params import ParamState, Tensors, as_float32, joined
from thinwire.sync.reducers.feedback import ErrorFeedback
from thinwire.sync.reducers.slices import Slice, cut
from thinwire.sync.reducers.two_stage_feedback import exchange_in_two_stages
from thinwire.sync.strategy import Reducer, Step, Traits


@dataclass(frozen=True)
class _Part:
    param: ParamState
    grad: Tensor
    codec: KernelCodec
    is_in_place: bool
    """Whether the kernels take the gradient as it is, and need no copy in float32."""

    def out(self) -> AbstractContextManager[Tensor]:
        return nullcontext(self.grad) if self.is_in_place else as_float32(self.grad)


class CodecReducer(Reducer):
    def __init__(
        self,
        context: Context,
        codec: KernelCodec,
        *,
        vectors: KernelCodec | None = None,
        feedback: ErrorFeedback | None = None,
        collective: Collective | None = None,
        may_encode_twice: bool = False,
        momentum: Callable[[ParamState], Momentum | None] | None = None,
    ) -> None:
        """Without a `collective`, it picks the cheapest."""
        super().__init__(context)
        self.feedback, self._momentum = feedback or ErrorFeedback(), momentum
        only_rounds = isinstance(codec, Halves) or codec in (Blocks(8), Blocks(4))
        self.traits = Traits(
            feeds_back=self.feedback.keeps_state,
            holds_backlog=self.feedback.keeps_state and not only_rounds,
            sets_results_aside=bool(momentum) or not self.feedback.conserves,
            runs_users_code=codec.is_users,
            follows_steps=codec.follows_steps,
        )
        self._vector_codec = vectors
        self._chosen = collective
        self._may_encode_twice = may_encode_twice
        self.use(codec)
        for param in context.params:
            self.feedback.keep_for(param)

    def use(self, codec: KernelCodec) -> None:
        """Switch codecs. One collective serves the model, so no result depends on the buckets."""
        self.codec = codec
        params, ranks = self.context.params, self.context.channel.size
        payload = sum(self._codec_for(p).on(p.codec_call()).size(p.numel) for p in params)
        summed = payload if codec.summable_as else sum(param.tensor.nbytes for param in params)
        choices: dict[Collective, int] = {"all-gather": payload}
        if not codec.varies and not codec.votes:
            choices["all-reduce"] = summed
        if self._may_encode_twice and not codec.summable_as:
            choices["all-to-all"] = payload
        self.collective = self._chosen or cheapest(choices, ranks)
        self.traits = replace(self.traits, collective=self.collective)
        self._nbytes = summed if self.collective == "all-reduce" else payload

    def traffic(self) -> Traffic | None:
        if self.codec.varies:
            return None
        nbytes = self._nbytes
        if self.collective == "all-to-all":  # Each slice has its own header and rounding.
            pieces = (piece for pieces in self.slices.values() for piece in pieces)
            nbytes = sum(self._codec_for(piece.param).size(piece.numel) for piece in pieces)
        return traffic_of(self.collective, nbytes, self.context.channel.size, self.context.buckets)

    @functools.cached_property
    def slices(self) -> dict[ParamState, list[Slice]]:
        return cut(self.context.params, self.context.channel.size)

    def weight(self, step: Step, rows: int) -> Factor:
        """For decoding so many ranks' payloads into a gradient."""
        return step.loss_scale / (1 if self.codec.votes else rows * self.feedback.rate)

    def reduce(self, tensors: Tensors, step: Step) -> Stages:
        channel, by_broadcast = self.context.channel, self.collective == "broadcast"
        parts = [self._part(param, grad, step) for param, grad in tensors.items()]
        if self.collective == "all-to-all":
            yield from self._run_in_two_stages(parts, step)
            return
        sizes = [part.codec.size(part.param.numel) for part in parts]
        if self.codec.varies:
            rooms = (parts[0].grad.new_empty(size, dtype=torch.uint8) for size in sizes)
            messages = self._encode(parts, rooms, step)
            gathered = yield from channel.gather_messages(messages, by_broadcast=by_broadcast)
            self._decode(parts, gathered, step)
            return

        gathering = self.collective != "all-reduce"
        shape = (channel.size if gathering else 1, sum(sizes))
        payloads = parts[0].grad.new_empty(shape, dtype=torch.uint8)
        own = payloads[channel.rank if gathering else 0].zero_()
        self._encode(parts, own.split(sizes), step)
        if gathering:
            yield from channel.gather(payloads, by_broadcast=by_broadcast)
        elif dtype := self.codec.summable_as:
            yield from channel.average(own.view(dtype))
        self._decode(parts, payloads.split(sizes, dim=1), step)
        if not gathering and not self.codec.summable_as:
            del payloads, own  # They would outlive their use by the length of the pause.
            with joined(tensors) as flat:
                yield from channel.average(flat)

    def _run_in_two_stages(self, parts: list[_Part], step: Step) -> Stages:
        with ExitStack() as stack:
            feeds, outs = {}, {}
            for part in parts:
                feeds[part.param] = stack.enter_context(self._feed(part, step))
                outs[part.param] = stack.enter_context(part.out())
            yield from exchange_in_two_stages(
                self.context,
                {piece: self._codec_for(param) for param in feeds for piece in self.slices[param]},
                feeds,
                outs,
                step.index,
                self.weight(step, self.context.channel.size),
            )

    def _part(self, param: ParamState, grad: Tensor, step: Step) -> _Part:
        codec = self._codec_for(param).on(param.codec_call(step.index, self.context.channel.rank))
        is_in_place = codec.is_fused and grad.dtype in self.context.kernels.FLOATS
        return _Part(param, grad, codec, is_in_place)

    def _feed(self, part: _Part, step: Step) -> AbstractContextManager[Feed]:
        grad = part.grad if part.is_in_place else part.grad.float()
        momentum = self._momentum(part.param) if self._momentum else None
        return self.feedback.feed(part.param, grad, step, momentum)

    def _encode(self, parts: list[_Part], rooms: Iterable[Tensor], step: Step) -> list[Tensor]:
        kernels, payloads = self.context.kernels, []
        with kernels.together() as hold:
            for part, room in zip(parts, rooms, strict=True):
                with hold(self._feed(part, step)) as feed:
                    used = part.codec.encode(kernels, feed, room)
                payloads.append(room if used is None else used)
        return payloads

    def _decode(self, parts: list[_Part], gathered: Sequence[Tensor], step: Step) -> None:
        kernels, weight = self.context.kernels, self.weight(step, len(gathered[0]))
        with kernels.together() as hold:
            for part, rows in zip(parts, gathered, strict=True):
                with hold(part.out()) as out:
                    part.codec.decode(kernels, rows, out, weight)

    def _codec_for(self, param: ParamState) -> KernelCodec:
        return self._vector_codec if self._vector_codec and param.is_vector else self.codec
