"""Starting and stopping, this rank's place in the job, and what the build can do."""

from typing import Any

import torch
import torch.distributed as dist

from thinwire.adapters.horovod import session
from thinwire.errors import UsageError

NO_PROCESS_SETS = (
    "process sets are not supported; for a subset of ranks, make a group with "
    "torch.distributed.new_group() and use torch's collectives on it"
)


class _AllRanks:
    """The only process set there is."""

    process_set_id = 0

    @property
    def ranks(self) -> list[int]:
        return list(range(size()))

    def size(self) -> int:
        return size()

    def rank(self) -> int:
        return rank()

    def included(self) -> bool:
        return True


global_process_set = _AllRanks()
shutdown, is_initialized = session.shutdown, session.is_initialized


def require_all_ranks(process_set: object) -> None:
    if process_set is not global_process_set and process_set is not None:
        raise UsageError(NO_PROCESS_SETS)


def init(comm: Any = None, process_sets: Any = None) -> None:
    """Join the job, as `thinwire.init()` does. Call it on every rank."""
    if process_sets:
        raise UsageError(NO_PROCESS_SETS)
    if comm is not None and comm != []:
        raise UsageError("hvd.init(comm=...) is not supported; launch only the ranks that train")
    session.begin()


def rank() -> int:
    return session.current().members.rank


def size() -> int:
    return session.current().members.size


def local_rank() -> int:
    return session.current().local_rank


def local_size() -> int:
    return session.current().local_size


def cross_rank() -> int:
    """This rank's place among those that share its local rank."""
    return session.current().cross_rank


def cross_size() -> int:
    return session.current().cross_size


def is_homogeneous() -> bool:
    """Whether every machine has the same number of ranks."""
    return session.current().is_homogeneous


def nccl_built() -> bool:
    return dist.is_nccl_available()


def cuda_built() -> bool:
    return torch.version.cuda is not None


def rocm_built() -> bool:
    return torch.version.hip is not None


def _always() -> bool:
    return True


def _never() -> bool:
    return False


gloo_built = gloo_enabled = _always
mpi_built = mpi_enabled = mpi_threads_supported = ddl_built = ccl_built = _never
