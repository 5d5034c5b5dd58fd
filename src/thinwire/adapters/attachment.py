"""Keep a wire on the DDP model that a training library builds, and may build again."""

import functools
import weakref
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from thinwire.comm import membership
from thinwire.errors import UsageError, WarnOnce
from thinwire.sync.compress import compress
from thinwire.sync.first_broadcast import compare_before_broadcasting
from thinwire.sync.methods.spec import Spec, families, parse_method
from thinwire.sync.torch_internals import without_compile_wrapper
from thinwire.sync.wire import Wire
from thinwire.worker.schedulers import whole_number

_NOT_DDP = {"FSDP": "FSDP", "DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM", "XLA": "XLA"}


class Attachment:
    """`for_ddp` says how to make the library use DDP."""

    def __init__(self, method: Spec, *, for_ddp: str) -> None:
        self._method = parse_method(method)
        self._for_ddp = for_ddp
        self._warn_once = WarnOnce()
        self._ddp: weakref.ref[nn.Module] | None = None
        self._module: weakref.ref[nn.Module] | None = None
        self.wire: Wire | None = None
        compare_before_broadcasting()  # The library has yet to build DDP.

    def attach(
        self, model: nn.Module, optimizers: Iterable[Any], scaler: Any, *, inherit: bool = True
    ) -> Wire | None:
        """None without DDP. A model that trains again keeps its residuals."""
        ddp, real = without_compile_wrapper(model), [_unwrapped(each) for each in optimizers]
        if not isinstance(ddp, DistributedDataParallel):
            self._go_on_alone(model)
            return None
        if self.wire and self._ddp and self._ddp() is ddp:
            self.wire.training.optimizers = real
            return self.wire
        wire = compress(ddp, self._method, optimizer=real, scaler=scaler)
        if self.wire:
            if inherit and self._module and self._module() is ddp.module:
                wire.inherit(self.wire)
            self.wire.close()
        self.wire, self._ddp, self._module = wire, weakref.ref(ddp), weakref.ref(ddp.module)
        return wire

    def refuse_clipping(self, setting: str, limit: float | None) -> None:
        if "dgc" in families(str(self._method)) and self.wire and limit and limit > 0:
            raise UsageError(
                f"under dgc, .grad holds momentum, so {setting}={limit} would clip the wrong "
                f"quantity. Set {setting}=0, and to keep clipping use 'dgc:clip={limit}'"
            )

    def with_shared_weights(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.wire.synced() if self.wire else nullcontext():
            return method(*args, **kwargs)

    def flush(self) -> None:
        if self.wire:
            self.wire.flush()

    def _go_on_alone(self, model: nn.Module) -> None:
        if (ranks := max(membership.current().size, whole_number("WORLD_SIZE", 1))) > 1:
            raise UsageError(
                f"this job has {ranks} ranks, but {type(model).__name__} is not wrapped in "
                f"DistributedDataParallel, so there is nothing to compress. {self._for_ddp}"
            )
        self._warn_once("this is one process without DDP, so there is nothing to compress")


def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """A method, on this one instance. The wrapper gets the method, then its arguments."""
    method = getattr(owner, name)
    setattr(owner, name, functools.update_wrapper(functools.partial(wrapper, method), method))


def not_ddp(name: str) -> UsageError:
    return UsageError(f"thinwire compresses DDP, not {name}; train with DDP, or without thinwire")


def require_ddp(accelerator: Any) -> None:
    """For Accelerate, and for the Trainer that is built on it."""
    if name := _NOT_DDP.get(accelerator.distributed_type.name):
        raise not_ddp(name)


def _unwrapped(optimizer: Any) -> Optimizer:
    """A library's wrapper passes for an optimizer, but step hooks belong on the one inside."""
    while type(optimizer).__name__ == "AcceleratedOptimizer":
        optimizer = optimizer.optimizer
    return optimizer
