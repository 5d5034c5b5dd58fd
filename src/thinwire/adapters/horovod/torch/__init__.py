"""`import horovod.torch as hvd`. See docs/guides/migration.md."""

from typing import NoReturn

from thinwire.adapters.horovod.torch.basics import (
    NO_PROCESS_SETS,
    ccl_built,
    cross_rank,
    cross_size,
    cuda_built,
    ddl_built,
    global_process_set,
    gloo_built,
    gloo_enabled,
    init,
    is_homogeneous,
    is_initialized,
    local_rank,
    local_size,
    mpi_built,
    mpi_enabled,
    mpi_threads_supported,
    nccl_built,
    rank,
    rocm_built,
    shutdown,
    size,
)
from thinwire.adapters.horovod.torch.compression import Compression
from thinwire.adapters.horovod.torch.functions import (
    allgather_object,
    broadcast_object,
    broadcast_optimizer_state,
    broadcast_parameters,
)
from thinwire.adapters.horovod.torch.mpi_ops import (
    Adasum,
    Average,
    Max,
    Min,
    Product,
    Sum,
    allgather,
    allgather_async,
    allreduce,
    allreduce_,
    allreduce_async,
    allreduce_async_,
    alltoall,
    alltoall_async,
    barrier,
    broadcast,
    broadcast_,
    broadcast_async,
    broadcast_async_,
    grouped_allreduce,
    grouped_allreduce_,
    grouped_allreduce_async,
    grouped_allreduce_async_,
    join,
    poll,
    reducescatter,
    synchronize,
)
from thinwire.adapters.horovod.torch.optimizer import DistributedOptimizer
from thinwire.adapters.horovod.torch.sync_batch_norm import SyncBatchNorm

_LEFT_OUT = {
    "elastic": (
        "save with thinwire.Checkpoints, and start with `thinwire run --max-restarts K`, adding "
        "`--nnodes MIN:MAX` if machines come and go"
    ),
    **dict.fromkeys(["ProcessSet", "add_process_set", "remove_process_set"], NO_PROCESS_SETS),
    **dict.fromkeys(["start_timeline", "stop_timeline"], "use torch.profiler"),
    **dict.fromkeys(
        ["grouped_allgather", "grouped_allgather_async"], "call hvd.allgather_async for each tensor"
    ),
    **dict.fromkeys(
        ["reducescatter_async", "grouped_reducescatter", "grouped_reducescatter_async"],
        "call hvd.reducescatter for each tensor",
    ),
    "sparse_allreduce_async": "call hvd.allreduce_async on tensor.to_dense()",
    "PartialDistributedOptimizer": "give the local layers a plain optimizer of their own",
}


def __getattr__(name: str) -> NoReturn:
    if name in _LEFT_OUT:
        raise AttributeError(f"--compat does not provide hvd.{name}: {_LEFT_OUT[name]}")
    raise AttributeError(f"module 'horovod.torch' has no attribute {name!r}")
