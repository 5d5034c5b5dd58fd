"""Small exchanges between all ranks, on the CPU. Without a process group there is one rank."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from thinwire.comm import membership
from thinwire.errors import ThinwireError, UsageError

T = TypeVar("T")


def gather(value: Any) -> list[Any]:
    """Every rank's value. It travels as JSON, where torch's own would use pickle."""
    text, members = json.dumps(value).encode(), membership.current()
    if members.size == 1:
        return [json.loads(text)]
    longest = torch.tensor(len(text), device="cpu")
    dist.all_reduce(longest, dist.ReduceOp.MAX, members.cpu_group())
    own = torch.frombuffer(bytearray(text.ljust(int(longest))), dtype=torch.uint8)
    everyone = [torch.empty_like(own) for _ in range(members.size)]
    dist.all_gather(everyone, own, members.cpu_group())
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
    if (members := membership.current()).size > 1:
        dist.all_reduce(vote, dist.ReduceOp.MIN, members.cpu_group())
    return int(vote)
