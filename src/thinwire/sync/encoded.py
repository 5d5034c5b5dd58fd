"""A memory around a codec: encode, gather, decode."""

import functools
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from thinwire.codecs import Blocks, Codec, Halves
from thinwire.kernels import Feed, Momentum
from thinwire.kernels.interface import Factor
from thinwire.sync.costs import Collective, Traffic, cheapest, traffic_of
from thinwire.sync.exchange import Exchange, Site, Step
from thinwire.sync.memory import Memory
from thinwire.sync.pipeline import Stages
from thinwire.sync.slices import Slice, cut
from thinwire.sync.slots import Bucket, Slot, as_float32
from thinwire.sync.two_stage import exchange_in_two_stages


@dataclass(frozen=True)
class _Part:
    slot: Slot
    grad: Tensor
    codec: Codec
    is_in_place: bool
    """Whether the kernels take the gradient as it is, and need no copy in float32."""

    def out(self) -> AbstractContextManager[Tensor]:
        return nullcontext(self.grad) if self.is_in_place else as_float32(self.grad)


class Encoded(Exchange):
    def __init__(
        self,
        site: Site,
        codec: Codec,
        *,
        vectors: Codec | None = None,
        memory: Memory | None = None,
        collective: Collective | None = None,
        may_encode_twice: bool = False,
        clip: float | None = None,
        warmup_steps: int = 0,
    ) -> None:
        """Without a `collective`, it picks the cheapest."""
        super().__init__(site, clip=clip, warmup_steps=warmup_steps)
        self.memory = memory or Memory()
        self.sets_results_aside |= not self.memory.conserves
        self.sends_every_entry = isinstance(codec, Halves) or codec in (Blocks(8), Blocks(4))
        self.runs_users_code = codec.is_users
        self.follows_steps |= codec.follows_steps
        self._vector_codec = vectors
        self._chosen = collective
        self._may_encode_twice = may_encode_twice
        self.use(codec)
        for slot in site.slots:
            self.memory.keep_for(slot)

    def use(self, codec: Codec) -> None:
        """Switch codecs. One collective serves the model, so no result depends on the buckets."""
        self.codec = codec
        slots, ranks = self.site.slots, self.site.channel.size
        payload = sum(self._codec_for(slot).on(slot.occasion()).size(slot.numel) for slot in slots)
        summed = payload if codec.summable_as else sum(slot.param.nbytes for slot in slots)
        choices: dict[Collective, int] = {"all-gather": payload}
        if not codec.varies and not codec.votes:
            choices["all-reduce"] = summed
        if self._may_encode_twice and not codec.summable_as:
            choices["all-to-all"] = payload
        self.collective = self._chosen or cheapest(choices, ranks)
        self._nbytes = summed if self.collective == "all-reduce" else payload

    def traffic(self) -> Traffic:
        nbytes = self._nbytes
        if self.collective == "all-to-all":  # Each slice has its own header and rounding.
            pieces = (piece for pieces in self.slices.values() for piece in pieces)
            nbytes = sum(self._codec_for(piece.slot).size(piece.numel) for piece in pieces)
        return traffic_of(self.collective, nbytes, self.site.channel.size, self.site.buckets)

    @functools.cached_property
    def slices(self) -> dict[Slot, list[Slice]]:
        return cut(self.site.slots, self.site.channel.size)

    def momentum(self, slot: Slot) -> Momentum | None:
        return None

    def weight(self, step: Step, rows: int) -> Factor:
        """For decoding so many ranks' payloads into a gradient."""
        return step.loss_scale / (1 if self.codec.votes else rows * self.memory.rate)

    def run(self, bucket: Bucket, step: Step) -> Stages:
        channel, by_broadcast = self.site.channel, self.collective == "broadcast"
        parts = [self._part(slot, grad, step) for slot, grad in bucket.grads.items()]
        if self.collective == "all-to-all":
            yield from self._run_in_two_stages(parts, step)
            return
        sizes = [part.codec.size(part.slot.numel) for part in parts]
        if self.codec.varies:
            rooms = (bucket.buffer.new_empty(size, dtype=torch.uint8) for size in sizes)
            messages = self._encode(parts, rooms, step)
            gathered = yield from channel.gather_messages(messages, by_broadcast=by_broadcast)
            self._decode(parts, gathered, step)
            return

        gathering = self.collective != "all-reduce"
        shape = (channel.size if gathering else 1, sum(sizes))
        payloads = bucket.buffer.new_empty(shape, dtype=torch.uint8)
        own = payloads[channel.rank if gathering else 0].zero_()
        self._encode(parts, own.split(sizes), step)
        if gathering:
            yield from channel.gather(payloads, by_broadcast=by_broadcast)
        elif dtype := self.codec.summable_as:
            yield from channel.average(own.view(dtype))
        self._decode(parts, payloads.split(sizes, dim=1), step)
        if not gathering and not self.codec.summable_as:
            del payloads, own  # They would outlive their use by the length of the pause.
            with bucket.joined() as flat:
                yield from channel.average(flat)

    def _run_in_two_stages(self, parts: list[_Part], step: Step) -> Stages:
        with ExitStack() as stack:
            feeds, outs = {}, {}
            for part in parts:
                feeds[part.slot] = stack.enter_context(self._feed(part, step))
                outs[part.slot] = stack.enter_context(part.out())
            yield from exchange_in_two_stages(
                self.site,
                {piece: self._codec_for(slot) for slot in feeds for piece in self.slices[slot]},
                feeds,
                outs,
                step.index,
                self.weight(step, self.site.channel.size),
            )

    def _part(self, slot: Slot, grad: Tensor, step: Step) -> _Part:
        codec = self._codec_for(slot).on(slot.occasion(step.index, self.site.channel.rank))
        return _Part(slot, grad, codec, codec.is_fused and grad.dtype in self.site.kernels.FLOATS)

    def _feed(self, part: _Part, step: Step) -> AbstractContextManager[Feed]:
        grad = part.grad if part.is_in_place else part.grad.float()
        return self.memory.feed(part.slot, grad, step, self.momentum(part.slot))

    def _encode(self, parts: list[_Part], rooms: Iterable[Tensor], step: Step) -> list[Tensor]:
        kernels, payloads = self.site.kernels, []
        with kernels.together() as hold:
            for part, room in zip(parts, rooms, strict=True):
                with hold(self._feed(part, step)) as feed:
                    used = part.codec.encode(kernels, feed, room)
                payloads.append(room if used is None else used)
        return payloads

    def _decode(self, parts: list[_Part], gathered: Sequence[Tensor], step: Step) -> None:
        kernels, weight = self.site.kernels, self.weight(step, len(gathered[0]))
        with kernels.together() as hold:
            for part, rows in zip(parts, gathered, strict=True):
                with hold(part.out()) as out:
                    part.codec.decode(kernels, rows, out, weight)

    def _codec_for(self, slot: Slot) -> Codec:
        return self._vector_codec if self._vector_codec and slot.is_vector else self.codec
