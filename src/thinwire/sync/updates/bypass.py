"""Keep backward passes away from DDP's reducer, for methods that never send a gradient.

It would copy each one into a bucket and back, which takes as long as `thin`'s kernels.
"""

import torch
from torch.nn.parallel import DistributedDataParallel

from thinwire.sync import torch_internals
from thinwire.sync.driver import Driver
from thinwire.sync.slots import Bucket, plain_arithmetic
from thinwire.sync.stepping import WeakHook


class Bypass:
    """A pass that goes around these hooks, by calling `forward` itself, takes the usual way."""

    def __init__(self, ddp: DistributedDataParallel, driver: Driver) -> None:
        self._driver, self._site = driver, driver.site
        self._is_diverted = self._is_due = False
        for handle in (
            ddp.register_forward_pre_hook(WeakHook(self._before_forward)),
            ddp.register_forward_hook(WeakHook(self._after_forward), always_call=True),
            # For a loss that does not come from the model's output.
            *(torch_internals.before_accumulation(s.param, self._begin) for s in self._site.slots),
        ):
            self._site.cleanup.callback(handle.remove)

    @torch_internals.uncompiled
    def _before_forward(self, ddp: DistributedDataParallel, _: object) -> None:
        if torch.is_grad_enabled():
            self._is_diverted, self._is_due = ddp.require_backward_grad_sync, False
            ddp.require_backward_grad_sync = False

    @torch_internals.uncompiled
    def _after_forward(self, ddp: DistributedDataParallel, _: object, output: object) -> None:
        if not self._is_diverted:
            return
        self._is_diverted, self._is_due = False, True
        ddp.require_backward_grad_sync = ddp.require_forward_param_sync = True
        # A parameter's own hook may fire within a checkpoint's inner pass, which ends too soon.
        for tensor in torch_internals.tensors_in(output):
            if tensor.grad_fn:
                tensor.register_hook(self._begin)

    def _begin(self, *_: object) -> None:
        if self._is_due:
            self._is_due = False
            with plain_arithmetic(self._site.device):
                self._driver.begin(self._driver.loss_scale(self._site.device))
            torch_internals.after_backward(self._finish)

    def _finish(self) -> None:
        with plain_arithmetic(self._site.device):
            for slot in self._site.slots:
                grad = slot.flat_grad()
                grad = slot.param.new_zeros(1) if grad is None else grad
                self._driver.add(Bucket(grad, {slot: grad}))
            self._driver.drain()
            self._driver.deliver()
