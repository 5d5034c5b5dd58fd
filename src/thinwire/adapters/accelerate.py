"""Accelerate: `compress(accelerator, model, "int4")`, after `prepare()`."""

import functools
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer

from thinwire.adapters import residuals
from thinwire.adapters.attachment import Attachment, require_ddp
from thinwire.errors import UsageError
from thinwire.sync.spec import Spec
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
        accelerator.register_save_state_pre_hook(functools.partial(_save, wire, number)),
        accelerator.register_load_state_pre_hook(
            lambda _models, folder: residuals.load_from(Path(folder), wire, number)
        ),
    )
    for handle in handles:
        weakref.finalize(model, handle.remove)
    return wire


def _save(wire: Wire, number: int, _: object, weights: list[dict[str, Any]], folder: str) -> None:
    """Accelerate writes `weights` afterwards, so the shared ones go in as copies."""
    residuals.save_in(Path(folder), wire, number)
    if not wire._exchange.keeps_weights_apart:
        return
    with wire.synced():
        shared = {slot.param.data_ptr(): slot.param.detach().clone() for slot in wire._site.slots}
    for state in weights:
        for key, value in state.items():
            if isinstance(value, Tensor) and value.data_ptr() in shared:
                state[key] = shared[value.data_ptr()]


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
