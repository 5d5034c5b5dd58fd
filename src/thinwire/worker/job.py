"""`init()`: join the job that this process was started in."""

import atexit
import os
from dataclasses import dataclass

import torch
import torch.distributed as dist

from thinwire.errors import UsageError, warn

_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True, kw_only=True)
class Job:
    """This process's place in the job."""

    rank: int
    world_size: int
    local_rank: int
    device: torch.device


def init() -> Job:
    """Start the default process group, unless there is one, and pick this rank's device.

    Works under `thinwire run`, `torchrun`, and plain `python`, which makes a job of one rank.
    """
    local_rank = _whole_number("LOCAL_RANK", 0)
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    device = torch.device("cuda", local_rank % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        _start_group(choose_backend(gpus, _whole_number("LOCAL_WORLD_SIZE", 1)))
        atexit.register(_leave_group)
    return Job(
        rank=dist.get_rank(), world_size=dist.get_world_size(), local_rank=local_rank, device=device
    )


def choose_backend(gpus: int, local_ranks: int) -> str:
    if 0 < gpus < local_ranks:
        warn(
            f"{local_ranks} ranks share {gpus} GPU(s), which NCCL does not allow, so gradients "
            f"will travel through gloo. For full speed start {gpus} rank(s) on this machine."
        )
        return "gloo"
    return "cpu:gloo,cuda:nccl" if gpus and dist.is_nccl_available() else "gloo"


def _start_group(backend: str) -> None:
    world_size, rank = _whole_number("WORLD_SIZE", 1), _whole_number("RANK", 0)
    if rank >= world_size:
        raise UsageError(f"RANK is {rank}, so WORLD_SIZE must be larger than {world_size}")
    if world_size == 1:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        return
    if missing := [name for name in _LAUNCHER_VARIABLES if not os.environ.get(name)]:
        raise UsageError(
            f"WORLD_SIZE is {world_size}, but the environment lacks {', '.join(missing)}. Start "
            f"the script with `thinwire run -n {world_size} SCRIPT`, or unset WORLD_SIZE"
        )
    dist.init_process_group(backend)


def _leave_group() -> None:
    # Gloo's threads can abort the interpreter if they are still alive when it shuts down.
    if dist.is_initialized():
        dist.destroy_process_group()


def _whole_number(variable: str, default: int) -> int:
    text = os.environ.get(variable, "").strip()
    if text and not text.isdecimal():
        raise UsageError(f"{variable} must be a whole number, but it is {text!r}")
    return int(text) if text else default
