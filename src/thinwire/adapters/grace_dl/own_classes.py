"""A method that calls a script's own GRACE classes, a bucket at a time."""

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


@dataclass(frozen=True, kw_only=True)
class OwnCommunicator(Method):
    name = "grace"
    communicator: Any
    collective: Collective | None = None
    """Ours, for the script's compressor or memory. With None, the script sends, uncounted."""

    def __str__(self) -> str:
        parts = self.communicator, self.communicator.compressor, self.communicator.memory
        return f"{self.name}:{'+'.join(type(part).__name__ for part in parts)}"

    def _strategy(self, context: Context) -> Strategy:
        return Strategy(_Delegated(context, self))


class _Delegated(Reducer):
    def __init__(self, context: Context, method: OwnCommunicator) -> None:
        super().__init__(context)
        self.traits = Traits(collective=method.collective or "all-reduce", runs_users_code=True)
        self._communicator, self._collective = method.communicator, method.collective

    def reduce(self, tensors: Tensors, step: Step) -> Stages:
        communicator, context = self._communicator, self.context
        # A memory may keep the tensor that it is given.
        copies = [
            (param.shaped(flat).clone(memory_format=torch.contiguous_format), param.name)
            for param, flat in tensors.items()
        ]
        if self._collective:
            route = context.channel, self._collective, communicator.compressor
            compressed = [communicator._prepare(*each) for each in copies]
            results = yield from exchange(*route, compressed, context.device)
        else:
            sent = [communicator.send_step(*each) for each in copies]
            yield Until.NEXT_BUCKET
            results = [communicator.receive_step(*each) for each in sent]
        _overwrite(tensors, results)


def world() -> Channel:
    if not dist.is_initialized():
        raise UsageError("call hvd.init() or torch.distributed.init_process_group() first")
    return Channel(membership.current())


def exchange(
    channel: Channel,
    collective: Collective,
    compressor: Any,
    compressed: Sequence[tuple[Sequence[Tensor], Any]],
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


def _overwrite(bucket: Tensors, results: Sequence[Tensor]) -> None:
    for (param, flat), result in zip(bucket.items(), results, strict=True):
        if not isinstance(result, Tensor) or result.numel() != param.numel:
            found = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise UsageError(
                f"{param.name} has shape {list(param.tensor.shape)}, but decompresses to {found}"
            )
        param.shaped(flat).copy_(result.reshape(param.tensor.shape))
