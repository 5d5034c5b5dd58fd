"""Error feedback around a codec: encode, gather, decode."""

from dataclasses import dataclass

import torch
from torch import Tensor

from thinwire.codecs import Codec
from thinwire.kernels import Feed, Momentum
from thinwire.kernels.interface import Factor
from thinwire.sync.exchange import Exchange, Site, Step
from thinwire.sync.pipeline import Stages
from thinwire.sync.slots import Bucket, Slot


@dataclass(frozen=True)
class _Part:
    """One gradient's place in a bucket's payload."""

    slot: Slot
    grad: Tensor
    codec: Codec
    span: slice


class Encoded(Exchange):
    def __init__(
        self,
        site: Site,
        codec: Codec,
        *,
        vectors: Codec | None = None,
        clip: float | None = None,
        warmup_steps: int = 0,
    ) -> None:
        super().__init__(site, clip=clip, warmup_steps=warmup_steps)
        self._vector_codec = vectors or codec
        self.use(codec)
        for slot in site.slots:
            slot.keep("residual")

    def use(self, codec: Codec) -> None:
        """Switch codecs, and pick the cheaper collective.

        The choice is for the whole model, so that no result depends on DDP's buckets.
        """
        self.codec = codec
        slots, channel = self.site.slots, self.site.channel
        payload = sum(self._codec_for(slot).size(slot.numel) for slot in slots)
        summed = payload if codec.summable_as else sum(slot.param.nbytes for slot in slots)
        gathering_pays = channel.gather_cost(payload) <= channel.average_cost(summed)
        self.collective = "all-gather" if gathering_pays else "all-reduce"

    def momentum(self, slot: Slot) -> Momentum | None:
        return None

    def run(self, bucket: Bucket, step: Step) -> Stages:
        channel = self.site.channel
        parts = self._lay_out(bucket)
        gathering = self.collective == "all-gather"
        shape = (channel.size if gathering else 1, parts[-1].span.stop)
        payloads = bucket.buffer.new_empty(shape, dtype=torch.uint8)
        own = payloads[channel.rank if gathering else 0].zero_()
        self._encode(parts, own, step.gain)
        if gathering:
            yield from channel.gather(payloads)
            self._decode(parts, payloads, step.loss_scale / channel.size)
        elif dtype := self.codec.summable_as:
            yield from channel.average(own.view(dtype))
            self._decode(parts, payloads, step.loss_scale)
        else:
            self._decode(parts, payloads, step.loss_scale)
            del payloads, own  # They would outlive their use by the length of the pause.
            yield from channel.average(bucket.buffer)

    def _codec_for(self, slot: Slot) -> Codec:
        return self._vector_codec if slot.is_vector else self.codec

    def _lay_out(self, bucket: Bucket) -> list[_Part]:
        parts, end = [], 0
        for slot, grad in bucket.grads.items():
            codec = self._codec_for(slot)
            start, end = end, end + codec.size(slot.numel)
            parts.append(_Part(slot, grad, codec, slice(start, end)))
        return parts

    def _encode(self, parts: list[_Part], payload: Tensor, gain: Factor) -> None:
        for part in parts:
            momentum = self.momentum(part.slot)
            with part.slot.residual() as residual:
                feed = Feed(grad=part.grad.float(), residual=residual, gain=gain, momentum=momentum)
                part.codec.encode(self.site.kernels, feed, payload[part.span])

    def _decode(self, parts: list[_Part], payloads: Tensor, weight: Factor) -> None:
        for part in parts:
            in_place = part.grad.dtype == torch.float32
            out = part.grad if in_place else torch.zeros_like(part.grad, dtype=torch.float32)
            part.codec.decode(self.site.kernels, payloads[:, part.span], out, weight)
            if not in_place:
                part.grad.copy_(out)
