"""The DDP communication hook: it hands each backward pass's buckets to a driver."""

import functools

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from thinwire.errors import UsageError
from thinwire.sync.driver import Driver
from thinwire.sync.limits import SPARSE_GRADIENTS
from thinwire.sync.slots import Bucket, Slot, plain_arithmetic
from thinwire.sync.torch_internals import before_accumulation


class Hook:
    """DDP calls `compress_bucket` for each bucket in the same order on every rank.

    It waits for the futures only after the last call, which is therefore where they complete.
    """

    def __init__(self, driver: Driver, *, may_leave_parameters_out: bool) -> None:
        self._driver = driver
        self._site = driver.site
        self._slots = {slot.param: slot for slot in self._site.slots}
        self._may_leave_parameters_out = may_leave_parameters_out
        self._used: set[Slot] = set()
        self._pending: list[tuple[Bucket, Future[Tensor]]] = []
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
        with plain_arithmetic(device):
            if bucket.index() == 0:
                self._pending = []
                self._driver.begin(self._driver.loss_scale(device))
            self._pending.append((ours, future))
            for slot in ours.grads:
                slot.absent = slot not in self._used
                slot.idle = slot.absent and self._may_leave_parameters_out
            self._driver.add(ours)
            if bucket.is_last():
                self._finish()
        return future

    def _finish(self) -> None:
        pending, self._pending = self._pending, []
        self._used.clear()
        self._driver.drain()
        self._driver.deliver()
        for bucket, future in pending:
            future.set_result(bucket.buffer)
