"""`compress()`: check the call on every rank, then install the hook."""

import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from thinwire.comm import membership
from thinwire.comm.agreement import require_agreement
from thinwire.comm.equalising import equalise
from thinwire.comm.hierarchical import channel_for
from thinwire.errors import ThinwireError, UsageError
from thinwire.sync import torch_internals
from thinwire.sync.by_hand.watch import watch
from thinwire.sync.context import Training
from thinwire.sync.frontends.ddp import DdpFrontend
from thinwire.sync.frontends.limits import (
    require_supported,
    require_supported_module,
    require_supported_training,
)
from thinwire.sync.frontends.module import ModuleFrontend
from thinwire.sync.methods.options import Method
from thinwire.sync.methods.spec import Spec, parse_method
from thinwire.sync.wire import Wire, wires_of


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
        model: A `DistributedDataParallel` model, one under `fully_shard` on a mesh of replicas
            by shards (HSDP), or a plain module. A plain module gets rank 0's weights and buffers,
            and each backward pass then averages its gradients over all ranks. Any may be compiled.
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
    if not isinstance(inner, nn.Module):
        raise UsageError(f"compress() takes a torch.nn.Module, not a {type(inner).__name__}")
    if _uses_fsdp(inner):
        return _attach_to_shards(inner, method, training)
    return _attach_to_module(inner, method, training)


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


def _attach_to_module(module: nn.Module, spec: object, training: Training) -> Wire:
    if not dist.is_initialized():
        raise UsageError(
            "compress() needs a process group. Call `thinwire.init()` first, which also works in "
            "a single process, or torch.distributed.init_process_group()"
        )
    group = membership.current().group
    channel_for(membership.of(group))
    with _failing_together([group]):
        method = parse_method(spec)
        require_supported_training(training)
        require_supported_module(module)
        outgrown = _outgrown_wires(module)
    _agree([group], f"{method}, for {_trainable_part(module)}")
    # Before the method is built, since it may keep a copy of the weights.
    equalise([*module.parameters(), *module.buffers()], group)
    wire = _attach_together(
        [group], spec, lambda method: Wire(ModuleFrontend(module, group), method, training)
    )
    for earlier in outgrown:
        earlier.engine.strategy.retire()
        earlier.close()
    watch.start(wire)
    return wire


def _outgrown_wires(module: nn.Module) -> list[Wire]:
    """A second call is right only if it covers more, as after unfreezing layers."""
    wires, params = wires_of(module), set(module.parameters())
    trainable = {param for param in params if param.requires_grad and param.numel()}
    for wire in wires:
        covered = {param.tensor for param in wire.params}
        if not isinstance(wire.frontend, ModuleFrontend):
            raise UsageError(
                f"this {type(module).__name__} has been compressed since {wire.frontend.wrapping}; "
                "call compress() only once"
            )
        # Parameters that its module has dropped, as with an old head, need no wire.
        is_part = not covered.intersection(wire.frontend.ddp.module.parameters()) <= params
        if is_part or trainable <= covered:
            raise UsageError(
                f"this {type(module).__name__} is compressed already; call compress() only once, "
                "and again only on the whole model, after unfreezing or adding parameters"
            )
    return wires


def _trainable_part(module: nn.Module) -> str:
    trainable = [(name, p.shape) for name, p in module.named_parameters() if p.requires_grad]
    layout = torch_internals.uncompiled_name(repr(trainable))
    entries = sum(shape.numel() for _, shape in trainable)
    return f"{entries:,} trainable entries (layout {zlib.crc32(layout.encode()):08x})"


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
    with _failing_together(groups):
        method = parse_method(spec)
        wire = build(method)
    try:
        _agree(groups, str(method))
    except ThinwireError:
        wire.close()
        raise
    wire.attach()
    return wire


@contextmanager
def _failing_together(groups: Sequence[dist.ProcessGroup]) -> Iterator[None]:
    """For checks that `_agree` follows, where the others would wait for a rank that has failed."""
    try:
        yield
    except ThinwireError as error:
        _agree(groups, f"failed: {error}")
        raise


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
