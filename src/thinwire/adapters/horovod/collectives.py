"""Start a collective by name, on a copy of the script's tensor. Autograd does not see these."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from thinwire.adapters.horovod import session
from thinwire.adapters.horovod.matching import Kind, Request
from thinwire.adapters.horovod.transfers import Outcome
from thinwire.adapters.packing import pack, tensor_of, unpack

T = TypeVar("T")
U = TypeVar("U")


class Handle(Generic[T]):
    """Collectives that have been started, and how to make a result of them."""

    def __init__(self, futures: Sequence[Future[Outcome]], result: Callable[[], T]) -> None:
        self.futures = futures
        self.wait = result

    def then(self, convert: Callable[[T], U]) -> "Handle[U]":
        return Handle(self.futures, lambda: convert(self.wait()))

    @staticmethod
    def of_all(handles: Sequence["Handle[U]"]) -> "Handle[list[U]]":
        futures = [future for handle in handles for future in handle.futures]
        return Handle(futures, lambda: [handle.wait() for handle in handles])


def name_for(kind: Kind, name: str | None) -> str:
    return session.current().coordinator.name_for(kind, name)


def start(kind: Kind, name: str | None, tensor: Tensor, **details: Any) -> Handle[Outcome]:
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


def gather_objects(value: Any, name: str) -> list[Any]:
    """Every rank's plain value, without pickle. A rank that has joined gives None."""
    return [unpack(part) if part else None for part in gather_bytes(pack(value, name), name)]


def gather_bytes(data: bytes, name: str | None) -> list[bytes]:
    gathered, lengths = start("allgather", name, tensor_of(data)).wait()
    return [part.numpy().tobytes() for part in gathered.split(lengths)]
