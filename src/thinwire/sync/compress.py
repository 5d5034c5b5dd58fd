"""`compress()`: check the call on every rank, then install the hook."""

import sys
from collections.abc import Callable, Iterable, Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from thinwire.comm import membership
from thinwire.comm.agreement import require_agreement
from thinwire.comm.hierarchical import channel_for
from thinwire.errors import ThinwireError, UsageError
from thinwire.sync import torch_internals
from thinwire.sync.context import Training
from thinwire.sync.frontends.ddp import DdpFrontend
from thinwire.sync.frontends.limits import require_supported, require_supported_training
from thinwire.sync.methods.options import Method
from thinwire.sync.methods.spec import Spec, parse_method
from thinwire.sync.wire import Wire


def compress(
    model: nn.Module,
    method: Spec = "auto",
    *,
    optimizer: Optimizer | Iterable[Optimizer] | None = None,
    scaler: torch.amp.GradScaler | None = None,
) -> Wire:
    """Compress the gradients that a model's replicas exchange. Call it on every rank.

    Call it before the first backward pass. A rank that is late is named after 30 s, and gets as
    long as the process group's own timeout.

    Args:
        model: A `DistributedDataParallel` model, or one under `fully_shard` on a mesh of replicas
            by shards (HSDP). It may be compiled.
        method: A spec such as "dgc:density=0.001", an object from `thinwire.methods`, a
            `thinwire.Codec`, or a dict of those by patterns of parameter names. "auto" measures
            the job and the link, and chooses.
        optimizer: The model's optimizer, or several. "dgc" and the methods that act on updates
            need it.
        scaler: The `GradScaler`, if there is one. It is found by itself when each backward pass
            starts from `scaler.scale(loss)`.

    Returns:
        The model's `Wire`.

    Raises:
        UsageError: If the call is wrong on any rank, or ranks ask for different methods.
    """
    inner = torch_internals.without_compile_wrapper(model)
    optimizers = list(optimizer) if isinstance(optimizer, Iterable) else [optimizer]
    training = Training([each for each in optimizers if each is not None], scaler)
    if isinstance(inner, DistributedDataParallel):
        return _attach_to_ddp(inner, method, training)
    if isinstance(inner, nn.Module) and _uses_fsdp(inner):
        return _attach_to_shards(inner, method, training)
    raise UsageError(
        f"compress() needs a model wrapped in DistributedDataParallel, not a "
        f"{type(inner).__name__}. After `job = thinwire.init()`, write "
        "`model = torch.nn.parallel.DistributedDataParallel(model.to(job.device))`. "
        "A model under fully_shard() with replicas (HSDP) works too; DataParallel does not"
    )


def attach_alone(ddp: DistributedDataParallel, spec: str, training: Training) -> Wire:
    """For a launcher that has given all ranks the same spec, which they need not compare."""
    require_supported(ddp, training)
    wire = Wire(DdpFrontend(ddp), parse_method(spec), training)
    wire.attach()
    return wire


def _attach_to_ddp(ddp: DistributedDataParallel, spec: object, training: Training) -> Wire:
    def build(method: Method) -> Wire:
        require_supported(ddp, training)
        return Wire(DdpFrontend(ddp), method, training)

    # This may ask all ranks, so it goes before one can have failed.
    channel_for(membership.of(ddp.process_group))
    return _attach_together([ddp.process_group], spec, build)


def _uses_fsdp(model: nn.Module) -> bool:
    if "torch.distributed.fsdp" not in sys.modules:  # It is slow to import.
        return False
    from thinwire.sync.frontends.fsdp_limits import uses_fsdp

    return uses_fsdp(model)


def _attach_to_shards(model: nn.Module, spec: object, training: Training) -> Wire:
    from thinwire.sync.frontends.fsdp import FsdpFrontend
    from thinwire.sync.frontends.fsdp_internals import Sharding
    from thinwire.sync.frontends.fsdp_limits import replicated_mesh, require_fully_shard

    require_fully_shard(model)
    sharding = Sharding(model)
    mesh = replicated_mesh(sharding)

    def build(method: Method) -> Wire:
        require_supported_training(training)
        return Wire(FsdpFrontend(sharding, mesh), method, training)

    return _attach_together(mesh.get_all_groups(), spec, build)


def _attach_together(
    groups: Sequence[dist.ProcessGroup], spec: object, build: Callable[[Method], Wire]
) -> Wire:
    try:
        method = parse_method(spec)
        wire = build(method)
    except ThinwireError as error:
        _agree(groups, f"failed: {error}")  # The others would wait for this rank otherwise.
        raise
    try:
        _agree(groups, str(method))
    except ThinwireError:
        wire.close()
        raise
    wire.attach()
    return wire


def _agree(groups: Sequence[dist.ProcessGroup], value: str) -> None:
    """Along each dimension of a mesh in turn, so that a dispute in one reaches every rank."""
    remedy = "Every rank must call compress() on the same model with the same spec."
    disputes = []
    for group in groups:
        try:
            require_agreement(group, "the compression method", value, remedy=remedy)
        except UsageError as dispute:
            disputes.append(dispute)
            value = str(dispute).removesuffix(remedy).strip().replace("\n", "\n  ")
    if disputes:
        raise disputes[0]
