"""DGC as its own code and GRACE have it, with the momentum in a memory and not the optimizer."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from thinwire.codecs import Largest
from thinwire.errors import UsageError
from thinwire.kernels import Feed, Momentum, reference
from thinwire.sync.channel import Channel
from thinwire.sync.costs import Collective
from thinwire.sync.dgc import momentum_of
from thinwire.sync.encoded import Encoded
from thinwire.sync.exchange import Exchange, Site, Step
from thinwire.sync.memory import Memory, NoMemory
from thinwire.sync.options import FRACTION, SWITCH, Method, between, option
from thinwire.sync.pipeline import Stages
from thinwire.sync.routed import Routed
from thinwire.sync.slots import Bucket, Slot

Clip = Callable[[Bucket, Step, Channel], Stages]


@dataclass(frozen=True, kw_only=True)
class Corrected(Method):
    name = "dgc"
    density: float = option(0.001, FRACTION, "fraction of entries to send")
    momentum: float = option(0.9, between(0.0, 1.0), "the velocity's decay in each step")
    nesterov: bool = option(False, SWITCH, "look ahead")
    masking: bool = option(True, SWITCH, "clear an entry's momentum when it is sent")
    sparse: frozenset[str] | None = None
    """The parameters to sparsify, if not all. Others are averaged, and then given momentum."""
    halved: bool = False
    """Whether those others travel as float16."""
    remembers: bool = True
    clip: Clip | None = None
    collective: Collective | None = None

    def _exchange(self, site: Site) -> Exchange:
        sparse, dense = list[Slot](), list[Slot]()
        for slot in site.slots:
            for key in ("velocity", "residual") if self.remembers else ():
                slot.keep(key)
            (sparse if self.sparse is None or slot.name in self.sparse else dense).append(slot)
        if self.sparse and not sparse:
            raise UsageError(
                f"the compressor was initialised with names such as {min(self.sparse)!r}, and the "
                "optimizer has none of them; give both the same named_parameters"
            )
        kinds = ((_Sparse, sparse), (_Dense, dense))
        routes = [
            kind(dataclasses.replace(site, slots=slots), self) for kind, slots in kinds if slots
        ]
        return Routed(site, routes)

    def _momentum(self, slot: Slot) -> Momentum | None:
        if not self.remembers:
            return None
        return momentum_of(slot, self.momentum, nesterov=self.nesterov, masking=self.masking)


class _Sparse(Encoded):
    sets_results_aside = True

    def __init__(self, site: Site, method: Corrected) -> None:
        memory = Memory() if method.remembers else NoMemory()
        super().__init__(site, Largest(method.density), memory=memory, collective=method.collective)
        self._method = method

    def momentum(self, slot: Slot) -> Momentum | None:
        return self._method._momentum(slot)

    def run(self, bucket: Bucket, step: Step) -> Stages:
        if self._method.clip:
            yield from self._method.clip(bucket, step, self.site.channel)
        yield from super().run(bucket, step)


class _Dense(Exchange):
    sets_results_aside = True

    def __init__(self, site: Site, method: Corrected) -> None:
        super().__init__(site)
        self._method = method

    def run(self, bucket: Bucket, step: Step) -> Stages:
        with bucket.joined() as flat:
            sent = flat.half() if self._method.halved else flat
            yield from self.site.channel.average(sent)
            flat.copy_(sent)
        if self._method.clip:
            yield from self._method.clip(bucket, step, self.site.channel)
        for slot, grad in bucket.grads.items():
            update, momentum = (
                grad.new_zeros(len(grad), dtype=torch.float32),
                self._method._momentum(slot),
            )
            feed = Feed(grad=grad.float(), residual=update, gain=step.gain, momentum=momentum)
            finite = reference.accumulate(feed)
            grad.copy_(torch.where(finite, update.mul_(step.loss_scale), math.nan))
