"""What becomes of an exchange's result when no optimizer step uses it."""

from thinwire.errors import warn
from thinwire.sync.exchange import Site
from thinwire.sync.slots import Bucket
from thinwire.sync.torch_internals import before_accumulation, times_modified

_DISCARDS_TO_WARN = 20
"""More than a GradScaler skips while it finds its scale."""


class Carryover:
    """Such a result is either left in `.grad`, to be added to, or thrown away.

    One that is left comes back in the next bucket, when a script accumulates without `no_sync`.
    All ranks have it already, so it can be taken out before the exchange and put back after.
    """

    def __init__(self, site: Site, *, sets_aside: bool, advice: str) -> None:
        self._slots, self._training = site.slots, site.training
        self._sets_aside = sets_aside
        self._advice = advice
        self._modified: list[int] | None = None
        self._used = self._discarded = 0
        for slot in site.slots:
            site.cleanup.callback(before_accumulation(slot.param, self._look_back).remove)

    def take_out(self, bucket: Bucket) -> None:
        for slot, grad in bucket.grads.items():
            if slot.carried is not None:
                grad.sub_(slot.carried)

    def put_back(self, bucket: Bucket) -> None:
        for slot, grad in bucket.grads.items():
            if slot.carried is not None:
                grad.add_(slot.carried)
                slot.carried = None

    def note_exchange(self) -> None:
        self._modified = [times_modified(slot.param) for slot in self._slots]

    def _look_back(self) -> None:
        """Runs as the next backward pass begins."""
        if self._modified is None:
            return
        pairs, self._modified = zip(self._slots, self._modified, strict=True), None
        unstepped = [slot for slot, count in pairs if times_modified(slot.param) == count]
        if len(unstepped) < len(self._slots):
            self._used += 1
        elif all(slot.param.grad is None for slot in unstepped):
            self._discarded += 1
            often = self._discarded == _DISCARDS_TO_WARN and 0 < self._used < 10 * self._discarded
            # A fused optimizer's step leaves no mark, and so looks like a discard.
            is_fused = any(each.defaults.get("fused") for each in list(self._training.optimizers))
            if often and not is_fused and any(slot.state for slot in self._slots):
                warn(
                    "gradients are often exchanged and then cleared without an optimizer step, as "
                    "a GAN's discriminator's are. Their unsent part stays in the residual and "
                    f"leaks into later steps. {self._advice}"
                )
        for slot in unstepped if self._sets_aside else ():
            grad = slot.flat_grad()
            slot.carried = None if grad is None else grad.clone()
