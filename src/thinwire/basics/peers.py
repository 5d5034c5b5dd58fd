"""Small exchanges between all ranks, on the CPU. Without a process group there is one rank."""

import json
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from thinwire.errors import ThinwireError, UsageError

T = TypeVar("T")

_cpu_groups: "weakref.WeakKeyDictionary[Any, dist.ProcessGroup]" = weakref.WeakKeyDictionary()


def place() -> tuple[int, int]:
    """This rank, and the number of ranks."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def store() -> dist.Store | None:
    """For what ranks share without waiting for each other."""
    world = dist.group.WORLD
    return dist.PrefixStore("thinwire", world.get_group_store()) if world else None


def cpu_group() -> dist.ProcessGroup | None:
    """The default group, unless that takes only GPU tensors. Every rank must ask."""
    if "cpu" in dist.get_backend_config():
        return None
    if dist.group.WORLD not in _cpu_groups:
        # A script raises its own group's limit for a rank that comes late.
        timeout = max(timeout_of(dist.group.WORLD), dist.default_pg_timeout)
        _cpu_groups[dist.group.WORLD] = dist.new_group(timeout=timeout, backend="gloo")
    return _cpu_groups[dist.group.WORLD]


def timeout_of(group: Any) -> timedelta:
    """How long its collectives wait. Torch has no public name for that."""
    try:
        return group._get_backend(group._device_types[0]).options._timeout
    except (AttributeError, IndexError, RuntimeError):
        return dist.default_pg_timeout


def gather(value: Any) -> list[Any]:
    """Every rank's value. It travels as JSON, where torch's own would use pickle."""
    text, ranks = json.dumps(value).encode(), place()[1]
    if ranks == 1:
        return [json.loads(text)]
    longest = torch.tensor(len(text), device="cpu")
    dist.all_reduce(longest, dist.ReduceOp.MAX, cpu_group())
    own = torch.frombuffer(bytearray(text.ljust(int(longest))), dtype=torch.uint8)
    everyone = [torch.empty_like(own) for _ in range(ranks)]
    dist.all_gather(everyone, own, cpu_group())
    return [json.loads(each.numpy().tobytes()) for each in everyone]


def together(action: Callable[[], T]) -> list[T]:
    """Every rank's result. If one rank fails, all raise its error, and so none is left waiting."""
    failure: ThinwireError | None = None
    try:
        outcome: dict[str, Any] = {"result": action()}
    except ThinwireError as error:
        failure, outcome = error, {"error": str(error), "usage": isinstance(error, UsageError)}
    outcomes = gather(outcome)
    if failure:
        raise failure
    for rank, each in enumerate(outcomes):
        if "error" in each:
            raise (UsageError if each["usage"] else ThinwireError)(f"rank {rank}: {each['error']}")
    return [each["result"] for each in outcomes]


def least(number: int) -> int:
    vote = torch.tensor(int(number), device="cpu")
    if place()[1] > 1:
        dist.all_reduce(vote, dist.ReduceOp.MIN, cpu_group())
    return int(vote)
