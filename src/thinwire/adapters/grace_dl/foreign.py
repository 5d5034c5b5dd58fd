"""Exchanges that call a script's own GRACE classes, a bucket at a time."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from thinwire.adapters.horovod.buckets import shaped
from thinwire.codecs.messages import from_bytes, to_bytes
from thinwire.errors import UsageError
from thinwire.sync.channel import Channel
from thinwire.sync.costs import Collective
from thinwire.sync.exchange import Exchange, Site, Step
from thinwire.sync.options import Method
from thinwire.sync.pipeline import Stages, Until
from thinwire.sync.slots import Bucket

Compressed = tuple[Sequence[Tensor], Any]


@dataclass(frozen=True, kw_only=True)
class OwnCommunicator(Method):
    """The script does the sending too, so its bytes go uncounted."""

    name = "grace"
    communicator: Any

    def __str__(self) -> str:
        parts = self.communicator, self.communicator.compressor, self.communicator.memory
        return f"{self.name}:{'+'.join(type(part).__name__ for part in parts)}"

    def _exchange(self, site: Site) -> Exchange:
        return _Delegated(site, self.communicator)


@dataclass(frozen=True, kw_only=True)
class OwnParts(OwnCommunicator):
    """Its own compressor or memory, and our collectives."""

    def _exchange(self, site: Site) -> Exchange:
        return _Carried(site, self.communicator)


class _Delegated(Exchange):
    runs_users_code = True

    def __init__(self, site: Site, communicator: Any) -> None:
        super().__init__(site)
        self._communicator = communicator

    def run(self, bucket: Bucket, step: Step) -> Stages:
        sent = [self._communicator.send_step(grad, name) for name, grad in _copies(bucket)]
        yield Until.NEXT_BUCKET
        _overwrite(bucket, [self._communicator.receive_step(*each) for each in sent])


class _Carried(_Delegated):
    def __init__(self, site: Site, communicator: Any) -> None:
        super().__init__(site, communicator)
        self.collective = communicator._collective

    def run(self, bucket: Bucket, step: Step) -> Stages:
        compressor, device = self._communicator.compressor, bucket.buffer.device
        compressed = [self._communicator._prepare(grad, name) for name, grad in _copies(bucket)]
        results = yield from carry(
            self.site.channel, self.collective, compressor, compressed, device
        )
        _overwrite(bucket, results)


def world() -> Channel:
    if not (dist.is_initialized() and dist.group.WORLD):
        raise UsageError("call hvd.init() or torch.distributed.init_process_group() first")
    return Channel(dist.group.WORLD)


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


def _copies(bucket: Bucket) -> list[tuple[str, Tensor]]:
    """A memory may keep the tensor that it is given."""
    return [
        (slot.name, shaped(slot, flat).clone(memory_format=torch.contiguous_format))
        for slot, flat in bucket.grads.items()
    ]


def _overwrite(bucket: Bucket, results: Sequence[Tensor]) -> None:
    for (slot, flat), result in zip(bucket.grads.items(), results, strict=True):
        if not isinstance(result, Tensor) or result.numel() != slot.numel:
            found = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise UsageError(
                f"{slot.name} has shape {list(slot.param.shape)}, but decompresses to {found}"
            )
        shaped(slot, flat).copy_(result.reshape(slot.param.shape))
