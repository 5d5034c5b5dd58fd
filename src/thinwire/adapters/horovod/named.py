"""Start a collective by name, on a copy of the script's tensor. Autograd does not see these."""

import enum
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from numbers import Integral
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from thinwire.adapters.horovod import session
from thinwire.adapters.horovod.packing import pack, unpack
from thinwire.adapters.horovod.requests import Kind, Request
from thinwire.adapters.horovod.transfers import Outcome
from thinwire.errors import UsageError

T = TypeVar("T")
U = TypeVar("U")


class ReduceOp(enum.IntEnum):
    Average = 0
    Sum = 1
    Adasum = 2
    Min = 3
    Max = 4
    Product = 5


class Handle(Generic[T]):
    """Collectives that have been started, and how to make a result of them."""

    def __init__(self, futures: Sequence[Future[Outcome]], result: Callable[[], T]) -> None:
        self.futures = futures
        self.wait = result

    def is_done(self) -> bool:
        return all(future.done() for future in self.futures)

    def then(self, convert: Callable[[T], U]) -> "Handle[U]":
        return Handle(self.futures, lambda: convert(self.wait()))

    @staticmethod
    def of_all(handles: Sequence["Handle[U]"]) -> "Handle[list[U]]":
        futures = [future for handle in handles for future in handle.futures]
        return Handle(futures, lambda: [handle.wait() for handle in handles])


def require_op(op: object) -> ReduceOp:
    if not isinstance(op, ReduceOp):
        raise UsageError(f"op must be hvd.Average, Sum, Min, Max or Product; got {op!r}")
    if op is ReduceOp.Adasum:
        raise UsageError(
            "hvd.Adasum is not supported; use op=hvd.Average, and scale the learning rate by "
            "hvd.size()"
        )
    return op


def name_for(kind: Kind, name: str | None) -> str:
    return session.current().coordinator.name_for(kind, name)


def allreduce(
    tensor: Tensor, name: str | None, op: ReduceOp, prescale: float = 1.0, postscale: float = 1.0
) -> Handle[Tensor]:
    _require_dense("allreduce", tensor)
    if tensor.is_complex() and op not in (ReduceOp.Average, ReduceOp.Sum):
        raise UsageError(f"complex tensors take op=hvd.Average or hvd.Sum, not hvd.{op.name}")
    handle = _start("allreduce", name, _scaled(tensor.detach(), prescale), op=op.name)
    return handle.then(lambda outcome: _scaled(outcome.tensor, postscale))


def allgather(tensor: Tensor, name: str | None) -> Handle[Outcome]:
    _require_dense("allgather", tensor)
    return _start("allgather", name, torch.atleast_1d(tensor))


def broadcast(tensor: Tensor, root: int, name: str | None) -> Handle[Tensor]:
    _require_dense("broadcast", tensor)
    size = session.current().members.size
    if not isinstance(root, Integral) or not 0 <= root < size:
        raise UsageError(f"root_rank must be from 0 to {size - 1}; got {root!r}")
    return _start("broadcast", name, tensor, root=int(root)).then(lambda outcome: outcome.tensor)


def alltoall(tensor: Tensor, splits: Any, name: str | None) -> Handle[Outcome]:
    _require_dense("alltoall", tensor)
    size, rows = session.current().members.size, len(tensor) if tensor.dim() else -1
    counts = [rows // size] * size if splits is None else [int(count) for count in splits]
    if len(counts) != size or min(counts) < 0 or sum(counts) != rows:
        raise UsageError(
            f"alltoall cannot cut a tensor of shape {list(tensor.shape)} into {counts}; splits "
            f"must be {size} row counts that add up to its first dimension"
        )
    return _start("alltoall", name, tensor, splits=counts)


def barrier() -> None:
    coordinator, name = session.current().coordinator, name_for("barrier", None)
    coordinator.wait(coordinator.submit(Request("barrier", name)), f"barrier {name!r}")


def gather_objects(value: Any, name: str) -> list[Any]:
    """Every rank's plain value, without pickle. A rank that has joined gives None."""
    return [unpack(part) if part else None for part in gather_bytes(pack(value, name), name)]


def gather_bytes(data: bytes, name: str | None) -> list[bytes]:
    gathered, lengths = allgather(_tensor_of(data), name).wait()
    return [part.numpy().tobytes() for part in gathered.split(lengths)]


def broadcast_bytes(data: bytes, root: int, name: str | None) -> bytes:
    name = name_for("broadcast", name)
    length = broadcast(torch.tensor(len(data), device="cpu"), root, f"{name}.length").wait()
    own = _tensor_of(data.ljust(int(length)))
    return broadcast(own, root, name).wait().numpy().tobytes()


def _start(kind: Kind, name: str | None, tensor: Tensor, **details: Any) -> Handle[Outcome]:
    coordinator, device = session.current().coordinator, tensor.device
    dtype = str(tensor.dtype).removeprefix("torch.")
    request = Request(kind, name_for(kind, name), dtype, list(tensor.shape), **details)
    with torch.inference_mode(False):  # Another thread could not write to an inference tensor.
        own = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    future = coordinator.submit(request, own)

    def result() -> Outcome:
        outcome = coordinator.wait(future, f"{kind} {request.name!r}")
        return outcome._replace(tensor=outcome.tensor.to(device))

    return Handle([future], result)


def _require_dense(kind: Kind, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise UsageError(
            f"{kind} takes a tensor, not a {type(tensor).__name__}; wrap a number in "
            "torch.tensor(), or use hvd.allgather_object or hvd.broadcast_object"
        )
    if tensor.layout is not torch.strided:
        raise UsageError(f"{kind} takes a dense tensor; call .to_dense() first")


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else (tensor * factor).to(tensor.dtype)


def _tensor_of(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
