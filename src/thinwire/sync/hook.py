"""The DDP communication hook: it drives an exchange through each backward pass."""

import dataclasses
import functools
import math
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from thinwire.errors import UsageError
from thinwire.kernels.interface import Factor
from thinwire.sync.carryover import Carryover
from thinwire.sync.exchange import Exchange, Step
from thinwire.sync.limits import SPARSE_GRADIENTS
from thinwire.sync.pipeline import Pipeline
from thinwire.sync.slots import Bucket, Slot
from thinwire.sync.torch_internals import before_accumulation


class Hook:
    """DDP calls `compress_bucket` for each bucket in the same order on every rank.

    It waits for the futures only after the last call, which is therefore where they complete.
    """

    def __init__(
        self,
        exchange: Exchange,
        on_begin: Callable[[], int],
        on_end: Callable[[], None],
        *,
        may_leave_parameters_out: bool,
    ) -> None:
        """`on_begin` returns the index of the step that is starting."""
        self._exchange = exchange
        self._site = exchange.site
        self._on_begin = on_begin
        self._on_end = on_end
        self._slots = {slot.param: slot for slot in self._site.slots}
        self._used: set[Slot] | None = None
        self._step = Step(0, 1.0)
        self._pipeline = Pipeline()
        self._pending: list[tuple[Bucket, Future[Tensor]]] = []
        self._carryover: Carryover | None = None
        if any(slot.state for slot in self._site.slots):
            # DDP keeps an unused parameter's `.grad` whole, so none of it may enter a residual.
            sets_aside = exchange.delivers_momentum or may_leave_parameters_out
            self._carryover = Carryover(self._site, sets_aside=sets_aside)
        if may_leave_parameters_out:
            self._watch_for_unused_parameters()

    def _watch_for_unused_parameters(self) -> None:
        self._used = set()
        for slot in self._site.slots:
            handle = before_accumulation(slot.param, functools.partial(self._used.add, slot))
            self._site.cleanup.callback(handle.remove)

    # DDP checks the name `bucket` and both annotations, and rejects them as strings.
    def compress_bucket(self, _: None, bucket: dist.GradBucket) -> Future[Tensor]:
        if bucket.buffer().is_sparse:
            raise UsageError(SPARSE_GRADIENTS)
        ours = Bucket.of(bucket, self._slots)
        device = ours.buffer.device
        future: Future[Tensor] = Future(devices=[] if device.type == "cpu" else [device])
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            if bucket.index() == 0:
                self._begin(device)
            self._pending.append((ours, future))
            if self._carryover:
                self._carryover.take_out(ours)
            if not self._exchange.clip:
                self._start(ours)
            if bucket.is_last():
                self._finish()
        return future

    def _begin(self, device: torch.device) -> None:
        self._pipeline, self._pending = Pipeline(), []
        self._step = Step(self._on_begin(), self._loss_scale(device))
        self._exchange.begin(self._step)

    def _loss_scale(self, device: torch.device) -> Factor:
        scaler = self._site.training.scaler
        if scaler is None or not scaler.is_enabled():
            return 1.0
        # `get_scale()` would wait on the device.
        return scaler.scale(torch.ones((), dtype=torch.float32, device=device))

    def _start(self, bucket: Bucket) -> None:
        for slot in bucket.grads:
            slot.idle = self._used is not None and slot not in self._used
        if bucket.grads:
            self._pipeline.start(self._exchange.run(bucket, self._step))

    def _finish(self) -> None:
        if self._exchange.clip:
            # The norm covers the whole gradient, so nothing could be sent before now.
            self._step = dataclasses.replace(self._step, shrink=self._shrink(self._exchange.clip))
            for bucket, _ in self._pending:
                self._start(bucket)
        self._pipeline.drain()
        for bucket, future in self._pending:
            if self._carryover:
                self._carryover.put_back(bucket)
            self._exchange.deliver(bucket, self._step)
            future.set_result(bucket.buffer)
        if self._carryover:
            self._carryover.note_exchange()
        self._pending = []
        if self._used:
            self._used.clear()
        self._on_end()

    def _shrink(self, max_norm: float) -> Tensor:
        """Clip each rank to max_norm/√N: N independent gradients of that norm sum to max_norm."""
        grads = {slot: grad for bucket, _ in self._pending for slot, grad in bucket.grads.items()}
        norms = [torch.linalg.vector_norm(grads[slot].float()) for slot in self._site.slots]
        norm = torch.linalg.vector_norm(torch.stack(norms)) / self._step.loss_scale
        shrink = max_norm / math.sqrt(self._site.channel.size) / (norm + 1e-6)
        return shrink.clamp(max=1)
