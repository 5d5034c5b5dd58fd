"""Tell a backward pass that the script discards from one that it uses without an optimizer.

Both end with cleared gradients and no step. A script may instead have updated the weights by hand,
or have added the gradients to a sum of its own, which it later gives to the optimizer.
"""

import gc
from collections import deque
from collections.abc import Collection, Mapping

import torch
from torch import Tensor
from torch.optim import Optimizer

from thinwire.sync import fingerprints
from thinwire.sync.exchange import Site
from thinwire.sync.slots import Slot
from thinwire.sync.stepping import groups_in
from thinwire.sync.stopwatch import Readout

_ALERT_PASSES = 50
"""Results are summarised for so long after a pass without a step, since that reads them all."""

_ANOTHER_DIRECTION = 0.1


class Passes:
    def __init__(self, site: Site) -> None:
        self._site = site
        self.stepped: set[Slot] = set()
        """Those that an optimizer has ever stepped."""
        self.manual: set[Slot] = set()
        """Those that the script updates by hand or not at all, so that a use would not show."""
        self.accumulates_by_hand = False
        self._held: set[Slot] = set()
        self._lately_stepped: set[Slot] = set()
        self._weights: tuple[list[Slot], Tensor] | None = None
        """Of those that were not lately stepped, as the last pass ended."""
        self._results: tuple[list[Slot], Tensor] | None = None
        self._alert_for = 1
        self._follows_unstepped = False
        self._verdicts: deque[Readout] = deque()

    def note_results(self, results: Mapping[Slot, Tensor]) -> None:
        doubtful = [slot for slot in results if slot not in self._lately_stepped]
        self._weights = (doubtful, fingerprints.fingerprint(doubtful)) if doubtful else None
        # A shard's result is added to its gradient, so the two cannot be compared.
        whole = {slot: result for slot, result in results.items() if slot.trained is slot.param}
        is_alert, self._alert_for = self._alert_for > 0 and whole, self._alert_for - 1
        self._results = ([*whole], fingerprints.directions([*whole.values()])) if is_alert else None

    def note_unstepped(self, slots: Collection[Slot]) -> None:
        """Another pass is beginning, and no step has used the last one's results for these."""
        self._alert_for, self._follows_unstepped = _ALERT_PASSES, True
        self._lately_stepped.difference_update(slots)
        if not self._weights:
            return
        (doubtful, earlier), self._weights = self._weights, None
        if set(doubtful).isdisjoint(slots):
            return
        if not self._held.issuperset(doubtful):
            self._find_holders(doubtful)
        moved = fingerprints.differs(earlier, doubtful).tolist()
        for slot, has_moved in zip(doubtful, moved, strict=True):
            if slot not in self._lately_stepped and (has_moved or slot not in self._held):
                self.manual.add(slot)

    def are_kept(self, grads: Mapping[Slot, Tensor]) -> dict[Slot, Tensor]:
        """For each gradient, whether it still holds a result and has not been zeroed.

        A result that was all zeros, as a threshold's can be, shares the fate of the others.
        """
        kept = {slot: grad.any() for slot, grad in grads.items()}
        if not self._results or not kept:
            return kept
        slots, directions = self._results
        were_zeros = directions[:, 0].isnan()
        others = torch.stack([*kept.values()]).any() | were_zeros.all()
        by_slot = dict(zip(slots, were_zeros & others, strict=True))
        return {slot: is_kept | by_slot.get(slot, False) for slot, is_kept in kept.items()}

    def before_step(self, held: Collection[Slot]) -> None:
        """See whether the step is getting the last result, scaled or not, or something else."""
        if self._results and self._follows_unstepped:
            slots, delivered = self._results
            grads = [slot.flat_grad() if slot in held else None for slot in slots]
            if rows := [row for row, grad in enumerate(grads) if grad is not None]:
                given = fingerprints.directions([grad for grad in grads if grad is not None])
                expected = torch.stack([delivered[row] for row in rows])
                turns = (given - expected).abs() > _ANOTHER_DIRECTION * expected.abs()
                self._verdicts.append(Readout(turns[:, 0].any() | (turns.float().mean() > 0.5)))
        while self._verdicts and self._verdicts[0].has_arrived():
            self.accumulates_by_hand |= bool(self._verdicts.popleft().wait())

    def note_step(self, held: Collection[Slot]) -> None:
        for slots in (self.stepped, self._lately_stepped, self._held):
            slots.update(held)
        self.manual.difference_update(held)
        self._follows_unstepped &= not held

    def _find_holders(self, slots: list[Slot]) -> None:
        """An optimizer that was not passed to `compress()` shows itself only when it steps."""
        optimizers = list(self._site.training.optimizers) or [
            each for each in gc.get_objects() if issubclass(type(each), Optimizer)
        ]
        self._held |= {slot for optimizer in optimizers for slot in groups_in(optimizer, slots)}
