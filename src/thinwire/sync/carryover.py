"""Keep an exchange's result out of the next one, when a script accumulates without `no_sync`."""

from thinwire.sync.exchange import Site
from thinwire.sync.slots import Bucket
from thinwire.sync.torch_internals import before_accumulation, times_modified


class Carryover:
    """A result that is left in `.grad` comes back in the next bucket.

    All ranks have it already, so it can be taken out before the exchange and put back after.
    """

    def __init__(self, site: Site) -> None:
        self._slots = site.slots
        self._modified: list[int] | None = None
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
        for slot in [slot for slot, count in pairs if times_modified(slot.param) == count]:
            grad = slot.flat_grad()
            slot.carried = None if grad is None else grad.clone()
