"""Keep backward passes away from DDP's reducer, for methods that read gradients where they are.

It would copy each one into a bucket and back, which takes as long as `thin`'s kernels.
"""

import torch
from torch.nn.parallel import DistributedDataParallel

from thinwire.sync import torch_internals
from thinwire.sync.engine import Engine
from thinwire.sync.optimizers import WeakHook
from thinwire.sync.params import plain_arithmetic


class Bypass:
    """A pass that goes around these hooks, by calling `forward` itself, takes the usual way."""

    def __init__(self, ddp: DistributedDataParallel, engine: Engine) -> None:
        self._engine = engine
        self._is_diverted = self._is_due = False
        for handle in (
            ddp.register_forward_pre_hook(WeakHook(self._before_forward)),
            ddp.register_forward_hook(WeakHook(self._after_forward), always_call=True),
        ):
            engine.context.cleanup.callback(handle.remove)

    def begin(self, *_: object) -> None:
        """Call it as early in a backward pass as can be. Further calls do nothing."""
        if self._is_due:
            self._is_due = False
            with plain_arithmetic(self._engine.context.device):
                self._engine.begin(self._engine.loss_scale())
            torch_internals.after_backward(self._finish)

    @torch_internals.uncompiled
    def _before_forward(self, ddp: DistributedDataParallel, _: object) -> None:
        engine = self._engine
        if torch.is_grad_enabled():
            # A machine's ranks average their gradients, and need the buckets for that.
            if engine.strategy.traits.skips_buckets and not engine.context.channel.pools_ranks:
                self._is_diverted = ddp.require_backward_grad_sync
                ddp.require_backward_grad_sync = False
            else:
                self._is_due = False

    @torch_internals.uncompiled
    def _after_forward(self, ddp: DistributedDataParallel, _: object, output: object) -> None:
        if not self._is_diverted:
            return
        self._is_diverted, self._is_due = False, True
        ddp.require_backward_grad_sync = ddp.require_forward_param_sync = True
        # A parameter's own hook may fire within a checkpoint's inner pass, which ends too soon.
        for tensor in torch_internals.tensors_in(output):
            if tensor.grad_fn:
                tensor.register_hook(self.begin)

    def _finish(self) -> None:
        with plain_arithmetic(self._engine.context.device):
            self._engine.finish_in_place()
