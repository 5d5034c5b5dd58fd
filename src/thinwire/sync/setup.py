"""`compress()`: check the call on every rank, then install the hook."""

from collections.abc import Iterable

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from thinwire.errors import ThinwireError, UsageError
from thinwire.sync import torch_internals
from thinwire.sync.agreement import require_agreement
from thinwire.sync.exchange import Training
from thinwire.sync.limits import require_supported
from thinwire.sync.spec import Spec, parse_method
from thinwire.sync.wire import Wire

PATIENCE_SECONDS = 120.0
"""How long `compress()` waits for the other ranks, which DDP's constructor has just lined up."""


def compress(
    model: nn.Module,
    method: Spec | None = None,
    *,
    optimizer: Optimizer | Iterable[Optimizer] | None = None,
    scaler: torch.amp.GradScaler | None = None,
) -> Wire:
    """Compress the gradients that a DDP model exchanges. Call it on every rank.

    Args:
        model: A `DistributedDataParallel` model, compiled or not.
        method: A spec such as "dgc:density=0.001", an object from `thinwire.methods`, a
            `thinwire.Codec`, or a dict of those by patterns of parameter names.
        optimizer: The model's optimizer, or several. "dgc" needs it.
        scaler: The `GradScaler`, if there is one, so that stored state is kept unscaled.

    Raises:
        UsageError: If the call is wrong on any rank, or ranks ask for different methods.
    """
    ddp = torch_internals.without_compile_wrapper(model)
    if not isinstance(ddp, DistributedDataParallel):
        raise UsageError(
            f"compress() needs a model wrapped in DistributedDataParallel, not a "
            f"{type(ddp).__name__}. After `job = thinwire.init()`, write "
            "`model = torch.nn.parallel.DistributedDataParallel(model.to(job.device))`. "
            "FSDP and DataParallel are not supported"
        )
    optimizers = list(optimizer) if isinstance(optimizer, Iterable) else [optimizer]
    training = Training([each for each in optimizers if each is not None], scaler)
    return _attach_together(ddp, method, training)


def attach_alone(ddp: DistributedDataParallel, spec: str, training: Training) -> Wire:
    """Without waiting for other ranks, for a launcher that has given them all the same spec."""
    require_supported(ddp, training)
    wire = Wire(ddp, parse_method(spec), training)
    wire._install(ddp)
    return wire


def _attach_together(ddp: DistributedDataParallel, spec: object, training: Training) -> Wire:
    def agree(value: str) -> None:
        remedy = "Every rank must call compress() on the same model with the same spec."
        require_agreement(
            ddp.process_group,
            "the compression method",
            value,
            remedy=remedy,
            patience=PATIENCE_SECONDS,
        )

    try:
        method = parse_method(spec)
        require_supported(ddp, training)
        wire = Wire(ddp, method, training)
    except ThinwireError as error:
        agree(f"failed: {error}")  # The others would wait for this rank otherwise.
        raise
    try:
        agree(str(method))
    except ThinwireError:
        wire._close()
        raise
    wire._install(ddp)
    return wire
