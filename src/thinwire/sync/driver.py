"""Take an exchange through one step, whoever fills the buckets."""

import dataclasses
import math
from collections.abc import Callable

import torch
from torch import Tensor

from thinwire.kernels.interface import Factor
from thinwire.sync.carryover import Carryover
from thinwire.sync.exchange import Exchange, Step
from thinwire.sync.overwrites import Overwrites
from thinwire.sync.pipeline import Pipeline
from thinwire.sync.rollback import Rollback
from thinwire.sync.scalers import scaler_in_use
from thinwire.sync.slots import Bucket
from thinwire.sync.torch_internals import norms


class Driver:
    """Call `begin`, `add` for each bucket in one order on all ranks, `drain` and `deliver`."""

    def __init__(
        self,
        exchange: Exchange,
        on_begin: Callable[[], int],
        on_end: Callable[[], None],
        *,
        carryover: Carryover | None,
        rollback: Rollback | None,
        overwrites: Overwrites | None,
        prescale: float = 1.0,
        postscale: float = 1.0,
    ) -> None:
        """`on_begin` returns the step's index. The scales apply before and after the exchange."""
        self.site = exchange.site
        self._exchange = exchange
        self._on_begin = on_begin
        self._on_end = on_end
        self._carryover, self._rollback, self._overwrites = carryover, rollback, overwrites
        self._prescale, self._postscale = prescale, postscale
        self._step = Step(0, 1.0)
        self._pipeline = Pipeline()
        self._buckets: list[Bucket] = []

    def loss_scale(self, device: torch.device) -> Factor:
        scaler = self.site.training.scaler or scaler_in_use()
        if scaler is None or not scaler.is_enabled():
            return 1.0
        # `get_scale()` would wait on the device.
        return scaler.scale(torch.ones((), dtype=torch.float32, device=device))

    def begin(self, loss_scale: Factor) -> None:
        self._pipeline, self._buckets = Pipeline(), []
        self._step = Step(self._on_begin(), loss_scale)
        if self._overwrites:
            self._overwrites.begin()
        self._exchange.begin(self._step)

    def add(self, bucket: Bucket) -> None:
        self._buckets.append(bucket)
        if self._carryover:
            self._carryover.take_out(bucket)
        if self._rollback and not self._exchange.keeps_gradients_local:
            self._rollback.remember(bucket)
        self.site.channel.pool(bucket, weighted=not self._exchange.keeps_gradients_local)
        if not self._exchange.clip:
            self._start(bucket)

    def drain(self) -> None:
        """Wait for every collective of the step."""
        if self._exchange.clip:
            # The norm covers the whole gradient, so nothing could be sent before now.
            self._step = dataclasses.replace(self._step, shrink=self._shrink(self._exchange.clip))
            for bucket in self._buckets:
                self._start(bucket)
        self._pipeline.add(self._exchange.end(self._buckets, self._step))
        self._pipeline.drain()

    def deliver(self) -> None:
        """Leave the final gradients in the buckets, and count the step."""
        buckets, self._buckets = self._buckets, []
        for bucket in buckets:
            if self._postscale != 1:
                bucket.buffer.mul_(self._postscale)
            if self._carryover:
                self._carryover.put_back(bucket)
            self._exchange.deliver(bucket, self._step)
        if self._carryover:
            self._carryover.note_exchange()
        if self._rollback:
            self._rollback.note_exchange(buckets)
        self._on_end()

    def _start(self, bucket: Bucket) -> None:
        if self._prescale != 1:
            bucket.buffer.mul_(self._prescale)
        if bucket.grads:
            self._pipeline.start(self._exchange.run(bucket, self._step))

    def _shrink(self, max_norm: float) -> Tensor:
        """Clip each rank to max_norm/√N: N independent gradients of that norm sum to max_norm."""
        grads = {slot: grad for bucket in self._buckets for slot, grad in bucket.grads.items()}
        each = norms([grads[slot] for slot in self.site.slots], 2)
        norm = torch.linalg.vector_norm(each) / self._step.loss_scale
        shrink = max_norm / math.sqrt(self.site.channel.size) / (norm + 1e-6)
        return shrink.clamp(max=1)
