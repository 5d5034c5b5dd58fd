"""A script's own compressor, with Horovod's `compress` and `decompress`, as a method."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from thinwire.adapters.horovod.buckets import shaped
from thinwire.errors import UsageError
from thinwire.sync.exchange import Exchange, Site, Step
from thinwire.sync.options import Method
from thinwire.sync.pipeline import Stages
from thinwire.sync.slots import Bucket, Slot


@dataclass(frozen=True, kw_only=True)
class OwnCompressor(Method):
    """Average what it makes of each gradient, without error feedback."""

    name = "compressor"
    compressor: Any

    def __post_init__(self) -> None:
        """It has no options to check."""

    def __str__(self) -> str:
        kind = self.compressor if isinstance(self.compressor, type) else type(self.compressor)
        return f"{self.name}:{kind.__name__}"

    def _exchange(self, site: Site) -> Exchange:
        return _Averaged(site, self.compressor)


class _Averaged(Exchange):
    runs_users_code = True

    def __init__(self, site: Site, compressor: Any) -> None:
        super().__init__(site)
        self._compressor = compressor

    def run(self, bucket: Bucket, step: Step) -> Stages:
        payloads: dict[torch.dtype, dict[Slot, Tensor]] = defaultdict(dict)
        contexts = {}
        for slot, flat in bucket.grads.items():
            payload, contexts[slot] = self._compress(slot, shaped(slot, flat))
            payloads[payload.dtype][slot] = payload
        for dtype, members in payloads.items():
            mean = torch.cat([payload.flatten() for payload in members.values()])
            average = self.site.channel.average if dtype.is_floating_point else self._average_whole
            yield from average(mean)
            parts = mean.split([payload.numel() for payload in members.values()])
            for (slot, payload), part in zip(members.items(), parts, strict=True):
                result = self._compressor.decompress(part.view(payload.shape), contexts[slot])
                shaped(slot, bucket.grads[slot]).copy_(result.reshape(slot.param.shape))

    def _average_whole(self, flat: Tensor) -> Stages:
        """Rounds down, as Horovod does. Integers are gathered, since their sum could wrap."""
        channel, length = self.site.channel, len(flat)
        rows = flat.new_zeros(channel.size, length + -length % 4)  # The channel moves words.
        rows[channel.rank, :length] = flat
        yield from channel.gather(rows.view(torch.uint8))
        flat.copy_(rows[:, :length].sum(dim=0) // channel.size)

    def _compress(self, slot: Slot, grad: Tensor) -> tuple[Tensor, Any]:
        result = self._compressor.compress(grad)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Tensor)):
            raise UsageError(
                f"the compressor's compress() must return (tensor, context), and for {slot.name} "
                "it did not. Ranks average that tensor, so it must have one shape on all of them"
            )
        return result
