"""A memory around a codec: encode, gather, decode."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from thinwire.codecs import Codec, Occasion
from thinwire.kernels import Momentum
from thinwire.kernels.interface import Factor
from thinwire.sync.exchange import Collective, Exchange, Site, Step
from thinwire.sync.memory import Memory
from thinwire.sync.pipeline import Stages
from thinwire.sync.slots import Bucket, Slot


@dataclass(frozen=True)
class _Part:
    slot: Slot
    grad: Tensor
    codec: Codec


class Encoded(Exchange):
    def __init__(
        self,
        site: Site,
        codec: Codec,
        *,
        vectors: Codec | None = None,
        memory: Memory | None = None,
        collective: Collective | None = None,
        clip: float | None = None,
        warmup_steps: int = 0,
    ) -> None:
        """Without a `collective`, it picks the cheaper."""
        super().__init__(site, clip=clip, warmup_steps=warmup_steps)
        self.memory = memory or Memory()
        self.sets_results_aside |= not self.memory.conserves
        self.runs_users_code = codec.is_users
        self.follows_steps |= codec.follows_steps
        self._vector_codec = vectors
        self._chosen = collective
        self.use(codec)
        for slot in site.slots:
            self.memory.keep_for(slot)

    def use(self, codec: Codec) -> None:
        """Switch codecs. One collective serves the model, so no result depends on the buckets."""
        self.codec = codec
        slots, channel = self.site.slots, self.site.channel
        payload = sum(self._codec_for(slot).size(slot.numel) for slot in slots)
        summed = payload if codec.summable_as else sum(slot.param.nbytes for slot in slots)
        gathering_pays = channel.gather_cost(payload) <= channel.average_cost(summed)
        must_gather = codec.varies or codec.votes
        cheaper: Collective = "all-gather" if gathering_pays or must_gather else "all-reduce"
        self.collective = self._chosen or cheaper

    def momentum(self, slot: Slot) -> Momentum | None:
        return None

    def weight(self, step: Step, rows: int) -> Factor:
        """For decoding so many ranks' payloads into a gradient."""
        return step.loss_scale / (1 if self.codec.votes else rows * self.memory.rate)

    def run(self, bucket: Bucket, step: Step) -> Stages:
        channel, by_broadcast = self.site.channel, self.collective == "broadcast"
        parts = [self._part(slot, grad, step) for slot, grad in bucket.grads.items()]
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

    def _part(self, slot: Slot, grad: Tensor, step: Step) -> _Part:
        occasion = Occasion(
            slot.name,
            step.index,
            self.site.channel.rank,
            slot.param.shape,
            slot.strides,
            slot.absent,
        )
        return _Part(slot, grad, self._codec_for(slot).on(occasion))

    def _encode(self, parts: list[_Part], rooms: Iterable[Tensor], step: Step) -> list[Tensor]:
        payloads = []
        for part, room in zip(parts, rooms, strict=True):
            with self.memory.feed(part.slot, part.grad, step, self.momentum(part.slot)) as feed:
                used = part.codec.encode(self.site.kernels, feed, room)
            payloads.append(room if used is None else used)
        return payloads

    def _decode(self, parts: list[_Part], gathered: Iterable[Tensor], step: Step) -> None:
        for part, rows in zip(parts, gathered, strict=True):
            with as_float32(part.grad) as out:
                part.codec.decode(self.site.kernels, rows, out, self.weight(step, len(rows)))

    def _codec_for(self, slot: Slot) -> Codec:
        return self._vector_codec if self._vector_codec and slot.is_vector else self.codec


def spans(sizes: Sequence[int]) -> Iterator[slice]:
    return itertools.starmap(slice, itertools.pairwise(itertools.accumulate(sizes, initial=0)))


@contextmanager
def as_float32(grad: Tensor) -> Iterator[Tensor]:
    """Where to decode for this gradient: itself, or zeros that are copied to it afterwards."""
    out = grad if grad.dtype == torch.float32 else torch.zeros_like(grad, dtype=torch.float32)
    yield out
    if out is not grad:
        grad.copy_(out)
