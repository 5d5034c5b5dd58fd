"""Accelerate: `compress(accelerator, model, "int4")`, after `prepare()`."""

import functools
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer

from thinwire.adapters import residuals
from thinwire.adapters.attachment import Attachment, require_ddp, wrap
from thinwire.errors import UsageError
from thinwire.sync.methods.spec import Spec
from thinwire.sync.wire import Wire

__all__ = ["compress"]


def compress(
    accelerator: Accelerator,
    model: nn.Module,
    method: Spec = "auto",
    *,
    optimizer: Optimizer | Iterable[Optimizer] | None = None,
) -> Wire | None:
    """Compress a model's gradients, and keep its residuals in `save_state()` and `load_state()`.

    Call it on every rank, after `prepare()` and before `load_state()`.

    Args:
        accelerator: The one that prepared the model.
        model: What `prepare()` returned.
        method: A spec or an object, as for `thinwire.compress()`.
        optimizer: One or several. By default, all that have been prepared.

    Returns:
        The wire, or None in one process without DDP.
    """
    if not isinstance(accelerator, Accelerator) or not isinstance(model, nn.Module):
        raise UsageError("the call is compress(accelerator, model, method)")
    require_ddp(accelerator)
    attachment = Attachment(
        method,
        for_ddp="Pass the model that accelerator.prepare() returned. Without a GPU, write "
        "Accelerator(cpu=True)",
    )
    number = _number_of(model, accelerator)
    optimizers = accelerator._optimizers if optimizer is None else optimizer
    wire = attachment.attach(
        model, optimizers if isinstance(optimizers, Iterable) else [optimizers], accelerator.scaler
    )
    if wire is None:
        return None
    # `register_for_checkpointing` would keep one rank's state, and refuse checkpoints without it.
    handles = (
        accelerator.register_save_state_pre_hook(
            lambda _models, _weights, folder: residuals.save_in(Path(folder), wire, number)
        ),
        accelerator.register_load_state_pre_hook(
            lambda _models, folder: residuals.load_from(Path(folder), wire, number)
        ),
    )
    for handle in handles:
        weakref.finalize(model, handle.remove)
    # Both `save_state` and `save_model` go through this.
    wrap(accelerator, "get_state_dict", functools.partial(_with_shared_weights, weakref.ref(wire)))
    return wire


def _with_shared_weights(
    wire: Callable[[], Wire | None], get: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Accelerate writes what it gets later on, so the shared weights go in as copies."""
    state, alive = get(*args, **kwargs), wire()
    if alive and alive.traits.keeps_weights_apart:
        with alive.synced():
            params = (each.tensor.detach() for each in alive.params)
            shared = {param.data_ptr(): param.clone() for param in params}
        for key, value in state.items():
            if isinstance(value, Tensor) and value.data_ptr() in shared:
                state[key] = shared[value.data_ptr()]
    return state


def _number_of(model: nn.Module, accelerator: Accelerator) -> int:
    """As Accelerate numbers the models' own files."""
    unwrapped = [
        accelerator.unwrap_model(each, keep_torch_compile=False)
        for each in (model, *accelerator._models)
    ]
    for number, each in enumerate(unwrapped[1:]):
        if each is unwrapped[0]:
            return number
    raise UsageError("call compress() after accelerator.prepare(), on the model that it returned")
