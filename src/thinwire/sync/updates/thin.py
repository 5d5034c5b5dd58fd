"""`thin`: each rank's unsent updates, as the largest of every few, while the next step runs."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from thinwire.errors import UsageError
from thinwire.kernels import Drift, layout
from thinwire.sync.costs import Collective, Traffic, cheapest, traffic_of
from thinwire.sync.exchange import Site, Step
from thinwire.sync.pipeline import Stages, Until
from thinwire.sync.slices import Parcel, Slice, cut, zeros_for
from thinwire.sync.slots import RELAY, SHARED, Bucket, Slot
from thinwire.sync.stepping import Arguments, closure_in, groups_in
from thinwire.sync.stopwatch import Readout
from thinwire.sync.torch_internals import for_each
from thinwire.sync.updates.apart import Apart
from thinwire.sync.updates.weights import editing, read

_VECTOR_WAYS = 2
"""Biases and norms are few, so they can afford a bit an entry."""

_MOST_UNDONE_LANDINGS = 3


def plan(
    site: Site, ways: int, interval: int, chosen: Collective | None
) -> tuple[Collective, Traffic]:
    ranks = site.channel.size
    payload = sum(layout.picks_size(slot.numel, _ways_for(slot, ways)) for slot in site.slots)
    payload //= interval
    collective = chosen or cheapest({"all-gather": payload, "all-to-all": payload}, ranks)
    return collective, traffic_of(collective, payload, ranks)


class Picked(Apart):
    """What a rank has not sent is its distance from the shared weights, so it needs no residual.

    Each exchange shrinks that distance to the share `kept`. Old updates that arrive late act as
    extra momentum, and cost more than they bring; `rate` makes up for the shorter steps.

    Each message has a flag for a rank that holds edits, so that asking costs no round trip.
    """

    def __init__(
        self,
        site: Site,
        *,
        ways: int,
        interval: int,
        rate: float,
        kept: float,
        collective: Collective | None,
    ) -> None:
        super().__init__(site, "thin", interval=interval, fragments=interval, overlap=1)
        self._ways, self._rate, self._kept = ways, rate, kept
        self._sends_flag = False
        self._undone_landings = 0
        self._flags: Readout | None = None
        """From the last exchange to land. They are read a step later, when a GPU has them."""
        self.collective, self._traffic = plan(site, ways, interval, collective)
        for slot in site.slots:
            for piece in self._own_slices(slot):
                relay = torch.zeros(piece.numel, dtype=torch.float32, device=slot.param.device)
                slot.state[_relay_key(piece)] = relay

    def traffic(self) -> Traffic:
        return self._traffic

    def end(self, buckets: list[Bucket], step: Step) -> Stages:
        """No gradient needs the weights any more, and no step has moved them since the launch."""
        has_heard = self._has_heard_of_edits()
        self._edits.share_within_party()
        self._land_all()
        if has_heard:
            self._settle_edits()
        return super().end(buckets, step)

    def before_step(self, optimizer: Optimizer, arguments: Arguments) -> Arguments:
        if groups_in(optimizer, self._unstepped) and not closure_in(*arguments):
            is_undone = self._edits.surround_the_pass()
            self._undone_landings = self._undone_landings + 1 if is_undone else 0
            if self._undone_landings == _MOST_UNDONE_LANDINGS:
                raise UsageError(
                    "the script changes weights before each backward pass and again after it, as "
                    "SAM does. thin brings in the other ranks' updates during that pass, so they "
                    "would be overwritten. Use a method for gradients, such as int4"
                )
        return super().before_step(optimizer, arguments)

    def progress(self) -> dict[str, Any]:
        return super().progress() | {"flags": [self._sends_flag, self._has_heard_of_edits()]}

    def resume(self, progress: Mapping[str, Any]) -> None:
        super().resume(progress)
        self._sends_flag, has_heard = progress["flags"]
        self._flags = Readout(torch.tensor(has_heard, device="cpu"))

    def _has_heard_of_edits(self) -> bool:
        return self._flags is not None and any(self._flags.wait().flatten().tolist())

    def _settle_edits(self) -> None:
        super()._settle_edits()
        self._flags = None

    def _prepare(self, slots: list[Slot]) -> None:
        self._sends_flag = bool(self._edits.found())

    def _step_will_wait(self) -> bool:
        return False

    def _round(self, slots: list[Slot]) -> Stages:
        if self.collective == "all-to-all":
            return self._round_in_two_stages(slots)
        return self._round_by_gathering(slots)

    def _round_by_gathering(self, slots: list[Slot]) -> Stages:
        kernels, channel = self.site.kernels, self.site.channel
        sizes = [layout.picks_size(slot.numel, _ways_for(slot, self._ways)) for slot in slots]
        shape = channel.size, layout.ALIGNMENT + sum(sizes)
        payloads = torch.zeros(shape, dtype=torch.uint8, device=self.site.device)
        flags, *columns = payloads.split([layout.ALIGNMENT, *sizes], dim=1)
        flags[channel.rank].fill_(self._sends_flag)
        parts = list(zip(slots, columns, strict=True))
        with kernels.together():
            for slot, rows in parts:
                ways = _ways_for(slot, self._ways)
                kernels.encode_picks(self._drift(slot), rows[channel.rank], ways)
        yield from channel.gather(payloads)
        yield Until.LAST_BUCKET
        self._flags = Readout(flags.clone())
        with kernels.together() as hold:
            for slot, rows in parts:
                with hold(self._editable_drift(slot)) as drift:
                    self._settle(slot, drift, rows[channel.rank, None], rows)

    def _round_in_two_stages(self, slots: list[Slot]) -> Stages:
        """The second rounding's error is kept apart. In one rank's weights it would be N-fold."""
        kernels, channel = self.site.kernels, self.site.channel
        ways = {
            piece: _ways_for(slot, self._ways) for slot in slots for piece in self._slices[slot]
        }
        sizes = {piece: layout.picks_size(piece.numel, ways[piece]) for piece in ways}
        first = Parcel(channel, sizes, self.site.device, flag=self._sends_flag)
        second = Parcel(channel, sizes, self.site.device)
        relays = [piece.slot.state[_relay_key(piece)] for piece in first.own]
        drifts = {slot: self._drift(slot) for slot in slots}
        with kernels.together():
            for piece in first.others:
                kernels.encode_picks(_part(drifts[piece.slot], piece), first[piece], ways[piece])

        dealt = yield from first.deal(with_own=False)
        means = zeros_for(first.own, self.site.device)
        _fill_with_share([*means.values()], [_part(drifts[p.slot], p) for p in means], channel.size)
        for_each("add_", [*means.values()], relays)
        del drifts
        with kernels.together():
            for piece, mean in means.items():
                kernels.add_picks(dealt[piece], mean, 1 / channel.size, ways[piece])
        with kernels.together():
            for piece, mean in means.items():
                kernels.encode_picks(mean, second[piece], ways[piece])
        yield from second.share()
        yield Until.LAST_BUCKET

        self._flags = Readout(first.flags.clone())
        with kernels.together() as hold:
            for piece, mean in means.items():
                kernels.add_picks(second[piece][None], mean, -1.0, ways[piece])
            for slot in slots:
                with hold(self._editable_drift(slot)) as drift:
                    for piece in self._slices[slot]:
                        sent = first[piece][None][: piece not in means]
                        self._settle(slot, _part(drift, piece), sent, second[piece][None])
        for_each("copy_", relays, [*means.values()])

    def _settle(self, slot: Slot, drift: Drift, sent: Tensor, agreed: Tensor) -> None:
        weight, ways = self._rate / len(agreed), _ways_for(slot, self._ways)
        self.site.kernels.settle_picks(drift, sent, agreed, weight, self._kept, ways)

    def _drift(self, slot: Slot) -> Drift:
        return Drift(read(slot, self.site.kernels.FLOATS), slot.flat(SHARED))

    @contextmanager
    def _editable_drift(self, slot: Slot) -> Iterator[Drift]:
        with editing(slot, self.site.kernels.FLOATS) as own:
            yield Drift(own, slot.flat(SHARED))

    def _unsent(self, slot: Slot) -> Tensor:
        """For a flush. Nothing decays there, so nothing needs the outer rate to make up for it."""
        unsent = self._drift(slot).unsent()
        for piece in self._own_slices(slot):
            relay = slot.state[_relay_key(piece)]
            unsent[piece.entries].add_(relay, alpha=self.site.channel.size)
            relay.zero_()
        return unsent

    def _own_slices(self, slot: Slot) -> list[Slice]:
        pieces = self._slices[slot] if self.collective == "all-to-all" else []
        return [piece for piece in pieces if piece.owner == self.site.channel.rank]

    @functools.cached_property
    def _slices(self) -> dict[Slot, list[Slice]]:
        """Each fragment is shared out by itself, so that every step loads all links alike."""
        ranks = self.site.channel.size
        return {
            slot: pieces for each in self._fragments for slot, pieces in cut(each, ranks).items()
        }


def _ways_for(slot: Slot, ways: int) -> int:
    return min(ways, _VECTOR_WAYS) if slot.is_vector else ways


def _relay_key(piece: Slice) -> str:
    return f"{RELAY}{piece.entries.start}"


def _fill_with_share(means: list[Tensor], drifts: list[Drift], ranks: int) -> None:
    for_each("copy_", means, [drift.own for drift in drifts])
    for_each("sub_", means, [drift.shared for drift in drifts])
    for_each("mul_", means, 1 / ranks)


def _part(drift: Drift, piece: Slice) -> Drift:
    return Drift(*(tensor[piece.entries] for tensor in drift))
