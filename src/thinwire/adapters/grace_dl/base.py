"""The classes from which scripts derive their own compressors, memories and communicators."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from thinwire.adapters.grace_dl.own_classes import OwnCommunicator
from thinwire.errors import UsageError
from thinwire.sync.methods.options import Method


class Compressor(ABC):
    average = True
    tensors_size_are_same = True

    def __init__(self, average: bool = True, tensors_size_are_same: bool = True) -> None:
        self.average = average
        self.tensors_size_are_same = tensors_size_are_same

    @abstractmethod
    def compress(self, tensor: Tensor, name: str) -> tuple[Sequence[Tensor], Any]:
        """The tensors to send, and a context that stays on this rank."""

    @abstractmethod
    def decompress(self, tensors: Sequence[Tensor], ctx: Any) -> Tensor: ...

    def aggregate(self, tensors: Sequence[Tensor]) -> Tensor:
        """Combine the ranks' decompressed tensors. With `average`, a division follows."""
        return sum(tensors[1:], tensors[0])


class Memory(ABC):
    @abstractmethod
    def compensate(self, tensor: Tensor, name: str) -> Tensor:
        """What to compress in the gradient's place."""

    def update(  # noqa: B027
        self, tensor: Tensor, name: str, compressor: Compressor, tensor_compressed: Any, ctx: Any
    ) -> None:
        """Note what was sent of the compensated tensor."""


class Communicator:
    """A subclass defines `send_receive`, or else `async_send` and `wait_receive`."""

    def __init__(
        self, compressor: Compressor, memory: Memory, world_size: int | None = None
    ) -> None:
        for role, given, call in (
            ("compressor", compressor, "compress"),
            ("memory", memory, "compensate"),
        ):
            if isinstance(given, type) or not hasattr(given, call):
                raise UsageError(
                    f"{type(self).__name__}(compressor, memory) takes an instance of a GRACE "
                    f"{role} there, not {given!r}"
                )
        self.compressor = compressor
        self.memory = memory
        self.world_size = world_size

    def step(self, tensor: Tensor, name: str) -> Tensor:
        """What all ranks agree on for this gradient."""
        tensors, ctx = self._prepare(tensor, name)
        return self.send_receive(tensors, name, ctx)

    def send_step(self, tensor: Tensor, name: str) -> tuple[Any, Any]:
        tensors, ctx = self._prepare(tensor, name)
        return self.async_send(tensors, name), ctx

    def receive_step(self, handles: Any, ctx: Any) -> Tensor:
        return self.wait_receive(handles, ctx)

    def send_receive(self, tensors: Sequence[Tensor], name: str, ctx: Any) -> Tensor:
        if not overrides(self, Communicator, "wait_receive"):
            raise UsageError(f"{type(self).__name__} must define send_receive() or wait_receive()")
        return self.wait_receive(self.async_send(tensors, name), ctx)

    def async_send(self, tensors: Sequence[Tensor], name: str) -> Any:
        return tensors, name

    def wait_receive(self, handles: Any, ctx: Any) -> Tensor:
        tensors, name = handles
        return self.send_receive(tensors, name, ctx)

    def _prepare(self, tensor: Tensor, name: str) -> tuple[Sequence[Tensor], Any]:
        tensor = self.memory.compensate(tensor, name)
        tensors, ctx = self.compressor.compress(tensor, name)
        self.memory.update(tensor, name, self.compressor, tensors, ctx)
        return tensors, ctx

    def _as_method(self) -> Method:
        """For `hvd.DistributedOptimizer`."""
        return OwnCommunicator(communicator=self)


def overrides(thing: object, base: type, *names: str) -> bool:
    """Whether a script has put its own code in place of these methods of `base`."""
    return any(
        name in vars(thing) or getattr(type(thing), name) is not getattr(base, name)
        for name in names
    )
