"""Reducers that call a script's own GRACE classes, a bucket at a time."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from thinwire.codecs.messages import from_bytes, to_bytes
from thinwire.comm import membership
from thinwire.comm.channel import Channel
from thinwire.comm.costs import Collective
from thinwire.comm.pipeline import Stages, Until
from thinwire.errors import UsageError
from thinwire.sync.context import Context
from thinwire.sync.methods.options import Method
from thinwire.sync.params import Tensors
from thinwire.sync.strategy import Reducer, Step, Strategy, Traits

Compressed = tuple[Sequence[Tensor], Any]


@dataclass(frozen=True, kw_only=True)
class OwnCommunicator(Method):
    """The script does the sending too, so its bytes go uncounted."""

    name = "grace"
    communicator: Any

    def __str__(self) -> str:
        parts = self.communicator, self.communicator.compressor, self.communicator.memory
        return f"{self.name}:{'+'.join(type(part).__name__ for part in parts)}"

    def _strategy(self, context: Context) -> Strategy:
        return Strategy(_Delegated(context, self.communicator))


@dataclass(frozen=True, kw_only=True)
class OwnParts(OwnCommunicator):
    """Its own compressor or memory, and our collectives."""

    def _strategy(self, context: Context) -> Strategy:
        return Strategy(_Carried(context, self.communicator))


class _Delegated(Reducer):
    traits = Traits(collective="all-reduce", runs_users_code=True)

    def __init__(self, context: Context, communicator: Any) -> None:
        super().__init__(context)
        self._communicator = communicator

    def reduce(self, tensors: Tensors, step: Step) -> Stages:
        sent = [self._communicator.send_step(grad, name) for name, grad in _copies(tensors)]
        yield Until.NEXT_BUCKET
        _overwrite(tensors, [self._communicator.receive_step(*each) for each in sent])


class _Carried(_Delegated):
    def __init__(self, context: Context, communicator: Any) -> None:
        super().__init__(context, communicator)
        self.traits = Traits(collective=communicator._collective, runs_users_code=True)

    def reduce(self, tensors: Tensors, step: Step) -> Stages:
        compressor, device = self._communicator.compressor, self.context.device
        compressed = [self._communicator._prepare(grad, name) for name, grad in _copies(tensors)]
        results = yield from carry(
            self.context.channel, self._communicator._collective, compressor, compressed, device
        )
        _overwrite(tensors, results)


def world() -> Channel:
    if not dist.is_initialized():
        raise UsageError("call hvd.init() or torch.distributed.init_process_group() first")
    return Channel(membership.current())


def carry(
    channel: Channel,
    collective: Collective,
    compressor: Any,
    compressed: Sequence[Compressed],
    device: torch.device,
) -> Generator[Until, None, list[Tensor]]:
    """The agreed tensor for each compressed one."""
    author = f"{type(compressor).__name__}.compress()"
    messages = [to_bytes(tensors, device, author) for tensors, _ in compressed]
    contexts = [ctx for _, ctx in compressed]
    if collective == "all-reduce":
        payloads = [from_bytes(message) for message in messages]
        yield from _add_up(channel, [part for each in payloads for part in each], compressor)
        return list(map(compressor.decompress, payloads, contexts))
    gathered = yield from channel.gather_messages(messages, by_broadcast=collective == "broadcast")
    totals = (
        compressor.aggregate([compressor.decompress(from_bytes(row), ctx) for row in rows])
        for rows, ctx in zip(gathered, contexts, strict=True)
    )
    return [total / channel.size if compressor.average else total for total in totals]


def _add_up(channel: Channel, tensors: list[Tensor], compressor: Any) -> Stages:
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        whole = not (dtype.is_floating_point or dtype.is_complex)
        if whole and compressor.average:
            raise UsageError(
                f"{type(compressor).__name__} sends {dtype}, such as positions or codes, whose "
                "mean over ranks means nothing; use Allgather in place of Allreduce"
            )
        alike = [tensor.view(-1) for tensor in tensors if tensor.dtype == dtype]
        flat = torch.cat(alike).to(torch.float64 if whole else dtype)
        yield from channel.average(flat)
        flat = flat if compressor.average else flat.mul_(channel.size)
        for tensor, part in zip(alike, flat.split([*map(len, alike)]), strict=True):
            tensor.copy_(part.round() if whole else part)


def _copies(bucket: Tensors) -> list[tuple[str, Tensor]]:
    """A memory may keep the tensor that it is given."""
    return [
        (param.name, param.shaped(flat).clone(memory_format=torch.contiguous_format))
        for param, flat in bucket.items()
    ]


def _overwrite(bucket: Tensors, results: Sequence[Tensor]) -> None:
    for (param, flat), result in zip(bucket.items(), results, strict=True):
        if not isinstance(result, Tensor) or result.numel() != param.numel:
            found = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise UsageError(
                f"{param.name} has shape {list(param.tensor.shape)}, but decompresses to {found}"
            )
        param.shaped(flat).copy_(result.reshape(param.tensor.shape))
