"""Share a model's entries out among ranks, each of which sums its own slices for all."""

import itertools
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from thinwire.codecs import Occasion
from thinwire.kernels.layout import ALIGNMENT, ceil_div
from thinwire.sync.channel import Channel
from thinwire.sync.pipeline import Until
from thinwire.sync.slots import Slot

_UNIT = 1024
"""Slices start on multiples of every codec's block."""

_WIDE_ENOUGH = 2**16
"""Each slice costs a header and some Python, so tensors are cut no finer than balance needs."""

_SLICES_FOR_BALANCE = 8


@dataclass(frozen=True, eq=False)
class Slice:
    slot: Slot
    entries: slice
    owner: int

    @property
    def numel(self) -> int:
        return self.entries.stop - self.entries.start

    def occasion(self, step: int, rank: int, stage: int) -> Occasion:
        name = f"{self.slot.name}/{self.entries.start}/{stage}"
        return Occasion(name, step, rank, absent=stage == 1 and self.slot.absent)


def cut(slots: Sequence[Slot], ranks: int) -> dict[Slot, list[Slice]]:
    total = sum(slot.numel for slot in slots)
    narrowest = min(_WIDE_ENOUGH, total // (_SLICES_FOR_BALANCE * ranks))
    loads = [0] * ranks
    slices: dict[Slot, list[Slice]] = {slot: [] for slot in slots}
    for slot in slots:
        count = min(ranks, ceil_div(slot.numel, max(narrowest, 1)))
        width = ceil_div(slot.numel, count * _UNIT) * _UNIT
        for start in range(0, slot.numel, width):
            owner = loads.index(min(loads))
            slices[slot].append(Slice(slot, slice(start, min(start + width, slot.numel)), owner))
            loads[owner] += slices[slot][-1].numel
    return slices


class Parcel:
    """The payloads of some slices, end to end and sorted by owner."""

    def __init__(
        self,
        channel: Channel,
        sizes: Mapping[Slice, int],
        device: torch.device,
        *,
        flag: bool | None = None,
    ) -> None:
        """A `flag` goes to every owner, in a header before its share."""
        self._channel, self._header = channel, 0 if flag is None else ALIGNMENT
        self._shares = [self._header] * channel.size
        for piece, size in sizes.items():
            self._shares[piece.owner] += size
        ordered = sorted(sizes, key=lambda piece: piece.owner)
        self._places = {}
        for piece, span in zip(ordered, spans([sizes[piece] for piece in ordered]), strict=True):
            headers = self._header * (piece.owner + 1)
            self._places[piece] = slice(span.start + headers, span.stop + headers)
        self.own = [piece for piece in ordered if piece.owner == channel.rank]
        self.others = [piece for piece in ordered if piece.owner != channel.rank]
        self._own_sizes = [sizes[piece] for piece in self.own]
        self._bytes = torch.zeros(sum(self._shares), dtype=torch.uint8, device=device)
        self.flags = self._bytes[:0]
        """Once it has been dealt, every rank's."""
        for share in self._bytes.split(self._shares) if flag else ():
            share[0] = 1

    def __getitem__(self, piece: Slice) -> Tensor:
        return self._bytes[self._places[piece]]

    def deal(self, *, with_own: bool) -> Generator[Until, None, dict[Slice, Tensor]]:
        """Send each slice to its owner. Return, for each of this rank's, a row from each rank."""
        rows = yield from self._channel.deal(self._bytes, self._shares)
        self.flags, rows = rows[:, : self._header], rows[:, self._header :]
        if not with_own:
            rows = torch.cat([rows[: self._channel.rank], rows[self._channel.rank + 1 :]])
        return dict(zip(self.own, rows.split(self._own_sizes, dim=1), strict=True))

    def share(self) -> Generator[Until, None, None]:
        """Replace every slice's payload with its owner's."""
        own = self._bytes.split(self._shares)[self._channel.rank]
        self._bytes = yield from self._channel.gather_uneven(own, self._shares)


def zeros_for(pieces: Collection[Slice], device: torch.device) -> dict[Slice, Tensor]:
    """In float32, and cleared all at once."""
    sizes = [piece.numel for piece in pieces]
    zeros = torch.zeros(sum(sizes), dtype=torch.float32, device=device)
    return dict(zip(pieces, zeros.split(sizes), strict=True))


def spans(sizes: Sequence[int]) -> Iterator[slice]:
    return itertools.starmap(slice, itertools.pairwise(itertools.accumulate(sizes, initial=0)))
