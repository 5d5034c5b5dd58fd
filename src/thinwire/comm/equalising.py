"""Give every rank one rank's tensors, bit for bit, and send only the pieces that differ.

Each choice follows from a collective's result, so all ranks make the same one.
"""

import hashlib
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor

from thinwire.basics.transfer_progress import TransferProgress
from thinwire.basics.waiting import waiting_for_ranks
from thinwire.comm.agreement import poll
from thinwire.comm.channel import average_cost, gather_cost
from thinwire.comm.digests import PIECE_BYTES, as_bytes, digests, is_plain, pieces_of
from thinwire.comm.torch_internals import all_gather_single, broadcast_coalesced
from thinwire.diagnose.finding import name_ranks
from thinwire.errors import UsageError

_BACKENDS = ("gloo", "nccl")
_LARGEST_BATCH = 32 * PIECE_BYTES
_BATCHES = 64
"""A transfer has about as many, for its progress to show."""
_IN_FLIGHT = 2
"""The link would stand idle for a round trip after each batch that travelled alone."""
_SECONDS_TO_LET_GO = 1
_LAYOUT, _CONTENT, _SEED = slice(0, 8), slice(8, 24), slice(24, 32)
"""The bytes of a rank's summary."""


class UnlikeTensors(UsageError):
    """Ranks' tensors differ in number, shape or dtype."""


def can_compare_in(group: dist.ProcessGroup) -> bool:
    try:
        backends = dist.get_backend_config(group)
    except (TypeError, ValueError):  # A group that was built by hand is not in torch's tables.
        return False
    return any(name in backends for name in _BACKENDS)


def equalise(tensors: Sequence[Tensor], group: dist.ProcessGroup, source: int = 0) -> int:
    """Overwrite them with those of the group's rank `source`. Returns the bytes that this took.

    Raises:
        UnlikeTensors: On every rank, with nothing changed.
    """
    if group.size() == 1 or not tensors:
        return 0
    comparison = Comparison(tensors, group)
    comparison.finish()
    comparison.send(source, comparison.progress(source))
    sent, lent = comparison.bytes_sent, comparison.lent
    del comparison
    # Gloo's threads need the GIL to let go of these. A DDP model that was freed meanwhile would
    # join those threads while it held the GIL, and deadlock.
    poll(lambda: not lent, _SECONDS_TO_LET_GO)
    return sent


def progress_of_weights(source: int, total: int, *, seeds_differ: bool) -> Callable[[int], None]:
    """Returns what to call with the bytes just sent. One rank on each machine speaks."""
    if os.environ.get("LOCAL_RANK", str(dist.get_rank())) != "0":
        return lambda _: None
    advice = "only weights that differ are sent. If one rank alone loads them, load them on all"
    if seeds_differ:
        advice += (
            ". If they differ by the ranks' seeds, call torch.manual_seed(0) on every rank before "
            "building the model, and seed each rank apart after that"
        )
    return TransferProgress(f"copying rank {source}'s weights", total, advice).advance


class Comparison:
    """Starts at once, so that other collectives can share its round trip. Call `finish`, `send`.

    Attributes:
        differing: The places of the tensors that some rank has otherwise, once it has finished.
        lent: The tensors that it has given to collectives, for as long as those live.
    """

    def __init__(self, tensors: Sequence[Tensor], group: dist.ProcessGroup) -> None:
        self._group, self._tensors = group, tensors
        self._device = torch.device("cpu")
        if "cpu" not in dist.get_backend_config(group):
            self._device = tensors[0].device
        self._opaque = {place for place, tensor in enumerate(tensors) if not is_plain(tensor)}
        self._pieces = [
            (place, piece)
            for place, tensor in enumerate(tensors)
            if place not in self._opaque
            for piece in pieces_of(tensor)
        ]
        self._digests = digests([piece for _, piece in self._pieces])
        self._unequal: list[Tensor] = []
        self.differing = set(self._opaque)
        self.lent: WeakSet[Tensor] = WeakSet()
        self._summaries, self._gathering = self._start_gathering(self._summary())
        self.bytes_sent = gather_cost(_SEED.stop, group.size())

    def finish(self) -> None:
        """If all ranks' tensors are equal, their summaries are all that travels."""
        with waiting_for_ranks("thinwire's comparison of tensors", moves_data=True):
            self._gathering.wait()
            self._summaries = self._summaries.cpu()
            if others := self._ranks_unlike_first(_LAYOUT):
                raise UnlikeTensors(
                    f"the parameters and buffers of {name_ranks(others)} differ from the first "
                    "rank's in number, shape or dtype. Build the same model on every rank"
                )
            if self._ranks_unlike_first(_CONTENT):
                self._find_unequal_pieces()

    def progress(self, source: int) -> Callable[[int], None]:
        total = sum(piece.nbytes for piece in self._unequal)
        seeds_differ = bool(self._ranks_unlike_first(_SEED))
        rank = dist.get_global_rank(self._group, source)
        return progress_of_weights(rank, total, seeds_differ=seeds_differ)

    def send(self, source: int, progress: Callable[[int], None] | None = None) -> None:
        with waiting_for_ranks("thinwire's broadcast of tensors", moves_data=True):
            for batch, data in self._broadcast_batches(source):
                if self._group.rank() != source:
                    _overwrite(batch, data)
                self.bytes_sent += len(data)
                if progress:
                    data[0].item()  # Under NCCL the host has not waited yet.
                    progress(len(data))
            opaque = [self._tensors[place].detach() for place in sorted(self._opaque)]
            broadcast_coalesced(opaque, self._group, source)
            self.bytes_sent += sum(each.numel() * each.element_size() for each in opaque)

    def _summary(self) -> Tensor:
        layout = [
            (place in self._opaque or tuple(tensor.shape), tensor.dtype)
            for place, tensor in enumerate(self._tensors)
        ]
        summary = bytearray(_SEED.stop)
        summary[_LAYOUT] = hashlib.shake_128(repr(layout).encode()).digest(8)
        summary[_CONTENT] = hashlib.shake_128(self._digests.numpy().tobytes()).digest(16)
        summary[_SEED] = torch.initial_seed().to_bytes(8)
        return torch.frombuffer(summary, dtype=torch.uint8)

    @torch.inference_mode(False)  # Gloo's threads could not write to an inference tensor.
    def _start_gathering(self, own: Tensor) -> tuple[Tensor, dist.Work]:
        group, copies = self._group, own.to(self._device).repeat(self._group.size(), 1)
        rows = torch.empty_like(copies)
        self.lent.update([copies, rows])
        if rows.is_cpu:  # This takes one round trip, and gloo's all-gather one for each rank.
            return rows, dist.all_to_all_single(rows, copies, group=group, async_op=True)
        return rows, all_gather_single(rows.view(-1), copies[0], group=group, async_op=True)

    def _ranks_unlike_first(self, part: slice) -> list[int]:
        is_unlike = (self._summaries[:, part] != self._summaries[0, part]).any(dim=1)
        ranks = dist.get_process_group_ranks(self._group)
        return [rank for rank, unlike in zip(ranks, is_unlike.tolist(), strict=True) if unlike]

    def _find_unequal_pieces(self) -> None:
        # The largest complement is the complement of the smallest.
        extremes = torch.stack([self._digests, ~self._digests]).to(self._device)
        self.lent.add(extremes)
        dist.all_reduce(extremes, dist.ReduceOp.MAX, self._group)
        self.bytes_sent += int(average_cost(extremes.nbytes, self._group.size()))
        is_unequal = (extremes[0] != ~extremes[1]).any(dim=1).tolist()
        for (place, piece), unequal in zip(self._pieces, is_unequal, strict=True):
            if unequal:
                self._unequal.append(piece)
                self.differing.add(place)

    def _broadcast_batches(self, source: int) -> Iterator[tuple[list[Tensor], Tensor]]:
        """Each batch of pieces with the source's bytes for it, as those arrive."""
        # The backend that has the model's device is the one that its owner has tuned.
        device = self._unequal[0].device if self._unequal else self._device
        rank = dist.get_global_rank(self._group, source)
        in_flight: deque[tuple[list[Tensor], Tensor, dist.Work]] = deque()

        def arrivals(leaving: int) -> Iterator[tuple[list[Tensor], Tensor]]:
            while len(in_flight) > leaving:
                batch, data, work = in_flight.popleft()
                work.wait()
                yield batch, data

        for batch in _batches(self._unequal):
            with torch.inference_mode(False):
                data = torch.cat([as_bytes(piece).to(device) for piece in batch])
            self.lent.add(data)
            in_flight.append((batch, data, dist.broadcast(data, rank, self._group, async_op=True)))
            yield from arrivals(leaving=_IN_FLIGHT - 1)
        yield from arrivals(leaving=0)


def _batches(pieces: Sequence[Tensor]) -> list[list[Tensor]]:
    total = sum(piece.nbytes for piece in pieces)
    limit = min(max(total // _BATCHES, PIECE_BYTES), _LARGEST_BATCH)
    batches: list[list[Tensor]] = []
    room = 0
    for piece in pieces:
        if piece.nbytes > room:
            batches.append([])
            room = limit
        batches[-1].append(piece)
        room -= piece.nbytes
    return batches


def _overwrite(pieces: Sequence[Tensor], data: Tensor) -> None:
    for piece, part in zip(pieces, data.split([piece.nbytes for piece in pieces]), strict=True):
        aligned = part.clone() if part.storage_offset() % piece.element_size() else part
        piece.copy_(aligned.view(piece.dtype).view(piece.shape))
