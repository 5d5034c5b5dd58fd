"""`hvd.DistributedOptimizer`."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from thinwire.adapters.horovod.buckets import parameters_of
from thinwire.adapters.horovod.collector import GradientCollector
from thinwire.adapters.horovod.torch.mpi_ops import allreduce
from thinwire.adapters.horovod.torch.wrapping import attach, require_passes
from thinwire.errors import UsageError, warn
from thinwire.sync.wire import Wire


def DistributedOptimizer(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    """Make `optimizer` exchange its gradients, and return it. Call this on every rank.

    The arguments are Horovod's, as `Arguments` lists them. GRACE's order works too, in which the
    compression comes second, or as `grace=`.
    """
    collector = attach(optimizer, args, kwargs)
    if isinstance(optimizer, _Distributed):  # Wrapped again, as after unfreezing layers.
        if optimizer.wire.stats().method == collector.wire.stats().method:
            collector.wire.inherit(optimizer.wire)
        optimizer.wire.close()
    else:
        _make_distributed(optimizer)
    vars(optimizer).update(_collector=collector, _known_groups=len(optimizer.param_groups))
    return optimizer


class _Distributed(Optimizer):
    """What a wrapped optimizer gains. It goes ahead of the optimizer's own class."""

    _collector: GradientCollector
    _known_groups: int
    _should_synchronize = True

    @property
    def wire(self) -> Wire:
        """For `stats()`, and for `thinwire.Checkpoints` to save the residuals."""
        return self._collector.wire

    @property
    def backward_passes_per_step(self) -> int:
        return self._collector.passes

    def set_backward_passes_per_step(self, passes: int) -> None:
        require_passes(passes)
        self._collector.passes = passes

    def synchronize(self) -> None:
        """Wait for the exchange, and put its result in `.grad`."""
        if len(self.param_groups) > self._known_groups:
            self._refuse_added_parameters()
        self._collector.synchronize()

    @contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Step without an exchange, after `synchronize()` and whatever edits the gradients."""
        before, self._should_synchronize = self._should_synchronize, False
        try:
            yield
        finally:
            self._should_synchronize = before
            self._collector.is_synchronized = False

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        if self._collector.is_pending:
            raise UsageError(
                "optimizer.zero_grad() was called after backward() but before step() or "
                "synchronize(), while gradients are being exchanged. To discard them, call "
                "optimizer.synchronize() first"
            )
        self._collector.is_synchronized = False
        super().zero_grad(*args, **kwargs)

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        """Copies and pickles are of the plain optimizer."""
        return _blank, (type(self).__bases__[1],), self.__getstate__()

    def _exchange_and_step(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._should_synchronize:
            pass
        elif args and callable(args[0]):
            args = (self._synchronizing(args[0]), *args[1:])
        elif kwargs.get("closure"):
            kwargs["closure"] = self._synchronizing(kwargs["closure"])
        elif self._collector.is_synchronized:
            warn(
                "optimizer.step() follows optimizer.synchronize(), so it exchanges nothing more. "
                "Step inside `with optimizer.skip_synchronize():` to say that this is meant."
            )
        else:
            self.synchronize()
        with self.skip_synchronize():
            return step(*args, **kwargs)

    def _synchronizing(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        def run() -> Any:
            loss = closure()
            if not self._collector.is_synchronized:
                self.synchronize()
            self._collector.is_synchronized = False
            if isinstance(self, torch.optim.LBFGS):  # It decides by the loss how often to call.
                return allreduce(torch.as_tensor(loss).detach(), name="the loss for LBFGS")
            return loss

        return run

    def _refuse_added_parameters(self) -> None:
        frontend = self.wire.frontend
        known = {*(each.tensor for each in frontend.params), *frontend.frozen.values()}
        if any(param.numel() and param not in known for param in parameters_of(self)):
            raise UsageError(
                "parameters were added to the optimizer after it was wrapped, so their gradients "
                "would never be exchanged; pass it to hvd.DistributedOptimizer again"
            )


def _make_distributed(optimizer: Any) -> None:
    """In place, so that whatever holds the optimizer already, such as a scheduler, stays right."""
    plain = type(optimizer)

    # With `wraps`, torch does not add its step hooks a second time, and dgc recognises SGD.
    @functools.wraps(plain.step)
    def step(self: _Distributed, /, *args: Any, **kwargs: Any) -> Any:
        return self._exchange_and_step(functools.partial(plain.step, self), *args, **kwargs)

    optimizer.__class__ = type(plain.__name__, (_Distributed, plain), {"step": step})
    if patched := vars(optimizer).get("step"):  # By a scheduler, around the plain class's step.
        exchanging = functools.partial(optimizer._exchange_and_step, patched)
        optimizer.step = functools.wraps(patched)(exchanging)


def _blank(kind: type[Optimizer]) -> Optimizer:
    return kind.__new__(kind)
