"""Small exchanges between all ranks, on the CPU. Without a process group there is one rank."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from thinwire.comm import membership
from thinwire.comm.torch_internals import all_gather_single
from thinwire.errors import ThinwireError, UsageError

T = TypeVar("T")

_FRAME_BYTES, _LENGTH_BYTES = 512, 8


def gather(value: Any) -> list[Any]:
    """Every rank's value. It travels as JSON, where torch's own would use pickle."""
    if (members := membership.current()).size == 1:
        return [json.loads(json.dumps(value))]
    return gather_on(members.cpu_group(), value)


def gather_on(group: dist.ProcessGroup, value: Any) -> list[Any]:
    """Only a value that is longer than a frame takes a second collective."""
    text = json.dumps(value, separators=(",", ":")).encode()

    def frames_of(length: int) -> list[bytes]:
        frame = (len(text).to_bytes(_LENGTH_BYTES) + text)[:length].ljust(length)
        own = torch.frombuffer(bytearray(frame), dtype=torch.uint8)
        everyone = own.new_empty(group.size(), length)
        all_gather_single(everyone.view(-1), own, group=group)
        return [row.tobytes() for row in everyone.numpy()]

    frames = frames_of(_FRAME_BYTES)
    longest = _LENGTH_BYTES + max(int.from_bytes(frame[:_LENGTH_BYTES]) for frame in frames)
    if longest > _FRAME_BYTES:
        frames = frames_of(longest)
    return [json.loads(frame[_LENGTH_BYTES:]) for frame in frames]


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
