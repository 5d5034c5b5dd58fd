"""Treat the whole model as one tensor, as global top-k does."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from thinwire.errors import UsageError
from thinwire.kernels.layout import MAX_NUMEL
from thinwire.sync.exchange import Exchange, Site, Step
from thinwire.sync.pipeline import Stages
from thinwire.sync.slices import spans
from thinwire.sync.slots import Bucket, Slot


class Pooled(Exchange):
    """Nothing can be chosen before the last gradient, so this does not overlap with backward."""

    def __init__(self, site: Site, build: Callable[[Site], Exchange]) -> None:
        super().__init__(site)
        sizes = [slot.numel for slot in site.slots]
        if sum(sizes) > MAX_NUMEL:
            raise UsageError(
                f"scope=global takes at most {MAX_NUMEL:,} parameters, and these are {sum(sizes):,}"
            )
        self._spans = dict(zip(site.slots, spans(sizes), strict=True))
        stand_in = site.slots[0].param.new_empty((), dtype=torch.float32).expand(sum(sizes))
        self._pool = Slot("", stand_in)
        self._inner = build(dataclasses.replace(site, slots=[self._pool]))
        self.collective = self._inner.collective
        self.sets_results_aside = self._inner.sets_results_aside
        for key, pooled in self._pool.state.items():
            for slot, span in self._spans.items():
                slot.state[key] = slot.shaped(pooled[span])
        self._arrived: dict[Slot, Tensor] = {}

    def begin(self, step: Step) -> None:
        self._arrived = {}

    def run(self, bucket: Bucket, step: Step) -> Stages:
        self._arrived |= bucket.grads
        if len(self._arrived) < len(self._spans):
            return
        grads, self._arrived = self._arrived, {}
        flat = torch.cat([grads[slot].float() for slot in self._spans])
        # As in `Slot.residual`, an idle parameter's backlog waits for a step that uses it.
        idle = [tensor for slot in grads if slot.idle for tensor in slot.state.values()]
        backlogs = [tensor.clone() for tensor in idle]
        for tensor in idle:
            tensor.zero_()
        yield from self._inner.run(Bucket(flat, {self._pool: flat}), step)
        for tensor, backlog in zip(idle, backlogs, strict=True):
            tensor.add_(backlog)
        alarm = flat.sum() * 0  # An overflow shows in one entry, and every optimizer must see it.
        for slot, span in self._spans.items():
            grads[slot].copy_(flat[span])[:1] += alarm
