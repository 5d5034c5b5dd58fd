"""DiLoCo and SparseLoCo: the mean of the ranks' changes is an outer optimizer's gradient."""

from torch import Tensor

from thinwire.sync.costs import Traffic
from thinwire.sync.exchange import Exchange
from thinwire.sync.pipeline import Stages, Until
from thinwire.sync.slots import SHARED, Slot
from thinwire.sync.updates.apart import Apart
from thinwire.sync.updates.local import through
from thinwire.sync.updates.weights import editing, matches_shared


class Outer(Apart):
    """The outer optimizer is SGD with Nesterov's momentum."""

    def __init__(
        self,
        averaging: Exchange,
        name: str,
        *,
        interval: int,
        rate: float,
        momentum: float = 0.0,
        fragments: int = 1,
        overlap: int = 0,
        mix: float = 0.0,
    ) -> None:
        """`mix` is the share of its own weights that a rank keeps after an overlapped round."""
        site = averaging.site
        super().__init__(site, name, interval=interval, fragments=fragments, overlap=overlap)
        self.collective = averaging.collective
        self._averaging = averaging
        self._rate, self._momentum, self._mix = rate, momentum, mix
        for slot in site.slots:
            if momentum:
                slot.keep("outer")
            if overlap:
                slot.keep("sending")

    def traffic(self) -> Traffic:
        payload, messages, trips, _ = self._averaging.traffic()
        return Traffic(payload / self.interval, messages / self.interval, trips)

    def _prepare(self, slots: list[Slot]) -> None:
        self._settle_edits()
        for slot in slots if self._overlap else ():
            slot.flat("sending").copy_(self._unsent(slot))

    def _unsent(self, slot: Slot) -> Tensor:
        """A 16-bit parameter that has not moved still differs from the shared one by a rounding."""
        unsent = super()._unsent(slot)
        return unsent.zero_() if matches_shared(slot) else unsent

    def _round(self, slots: list[Slot]) -> Stages:
        changes = {
            slot: slot.flat("sending").clone() if self._overlap else self._unsent(slot)
            for slot in slots
        }
        # A layer that no rank has trained since the last round stays put, whatever momentum and
        # residuals hold. Those wait until it trains again.
        for slot, change in changes.items():
            slot.idle = "residual" in slot.state and not change.any()
        yield from through(self._averaging, changes)
        yield Until.LAST_BUCKET if self._overlap else Until.NEXT_BUCKET
        for slot, change in changes.items():
            slot.idle = False
            if change.any():
                self._descend(slot, change)

    def _descend(self, slot: Slot, change: Tensor) -> None:
        if self._momentum:
            velocity = slot.flat("outer").mul_(self._momentum).add_(change)
            change.add_(velocity * self._momentum)
        # Not `alpha=`, which rounds once on some processors and twice on others.
        shared = slot.flat(SHARED).add_(change.mul_(self._rate))
        with editing(slot) as own:
            if self._overlap and self._mix:
                own.lerp_(shared, 1 - self._mix)
            else:
                own.copy_(shared)
