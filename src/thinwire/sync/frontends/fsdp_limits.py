"""The kinds of sharding that compression across replicas cannot work with."""

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from thinwire.errors import UsageError
from thinwire.kernels.layout import MAX_NUMEL
from thinwire.sync.frontends.fsdp_internals import Sharding

_USE_HSDP = (
    "Call fully_shard(..., mesh=mesh) with mesh = init_device_mesh(device_type, "
    "(replicas, shards), mesh_dim_names=('replicate', 'shard'))"
)


def uses_fsdp(model: nn.Module) -> bool:
    return any(isinstance(each, FSDPModule | FullyShardedDataParallel) for each in model.modules())


def require_fully_shard(model: nn.Module) -> None:
    if any(isinstance(module, FullyShardedDataParallel) for module in model.modules()):
        raise UsageError(f"FSDP1 (FullyShardedDataParallel) is not supported. {_USE_HSDP}")
    if not isinstance(model, FSDPModule):
        raise UsageError(
            f"only parts of this {type(model).__name__} are sharded; call fully_shard() on the "
            "model itself too"
        )


def replicated_mesh(sharding: Sharding) -> DeviceMesh:
    """The one mesh, of replicas by shards, that holds every parameter."""
    if not sharding.shards:
        raise UsageError("fully_shard() manages none of this model's parameters")
    first = next(iter(sharding.shards))
    mesh = sharding.shards[first].param.device_mesh
    for name, shard in sharding.shards.items():
        placements = shard.param.placements
        if shard.is_tensor_parallel:
            raise UsageError(
                f"{name} was a DTensor before fully_shard(), and tensor parallelism is not "
                "supported; use a mesh of replicas and shards alone"
            )
        if all(placement.is_replicate() for placement in placements):
            raise UsageError(
                f"{name} is under replicate(), which is not supported; wrap the model in "
                "DistributedDataParallel"
            )
        if len(placements) == 1:
            raise UsageError(
                f"{name} is under FSDP2 without a replicate dimension, and only the traffic "
                f"between replicas can be compressed. {_USE_HSDP}"
            )
        if shard.param.device_mesh != mesh:
            raise UsageError(f"{first} and {name} are on different meshes; use one for the model")
    if mesh.size(0) == 1 < mesh.size(1):  # A lone rank may make a trial run, as under DDP.
        raise UsageError(
            f"the replicate dimension of this 1×{mesh.size(1)} mesh has one rank, and only the "
            "traffic between replicas can be compressed. Replicas are the first dimension"
        )
    return mesh


def require_supported_shards(sharding: Sharding) -> None:
    for name, shard in sharding.shards.items():
        if shard.is_diverted:
            raise UsageError(f"{name} is compressed already; call compress() only once")
        if shard.is_offloaded:
            raise UsageError(f"{name} is under CPUOffloadPolicy, and CPU offload is not supported")
        if shard.param.requires_grad and shard.param.is_complex():
            raise UsageError(f"{name} is complex; store it as real, with torch.view_as_real")
        if shard.param.requires_grad and shard.padded_shape.numel() > MAX_NUMEL:
            raise UsageError(
                f"a shard of {name} has {shard.padded_shape.numel():,} entries, and the limit is "
                f"{MAX_NUMEL:,}; use more shards"
            )
    refuse_late_changes(sharding)


def refuse_late_changes(sharding: Sharding) -> None:
    """What a script can still do after `compress()`."""
    if sharding.is_nested:
        raise UsageError("this module is part of a larger sharded model; give compress() that one")
    for name, shard in sharding.shards.items():
        if shard.has_all_reduce_hook:
            raise UsageError(
                f"{name} has a hook from set_all_reduce_hook(), but compression replaces that "
                "all-reduce. Remove the hook, and edit .grad after backward()"
            )
