"""Notice a script that edits gradients between the hook and the optimizer's step."""

from collections import deque

import torch
from torch import Tensor

from thinwire.sync.exchange import Step
from thinwire.sync.slots import Slot
from thinwire.sync.stopwatch import Readout

_WATCHED_TENSORS = 4
_TOLERANCE = 1e-3


class TamperCheck:
    """Watches the norms of the smallest matrices: clipping scales them all, so that is enough.

    A factor that is the same in every step, as when a sum becomes a mean, is only another rate.
    """

    def __init__(self, slots: list[Slot]) -> None:
        matrices = sorted((slot for slot in slots if not slot.is_vector), key=lambda s: s.numel)
        self._watched = set(matrices[:_WATCHED_TENSORS])
        self._expected: dict[Slot, Tensor] = {}
        self._factors: dict[Slot, Tensor] = {}
        self._verdicts: deque[Readout] = deque()

    def record(self, slot: Slot, grad: Tensor, step: Step) -> None:
        if slot in self._watched:
            self._expected[slot] = grad.float().norm() / step.loss_scale

    def finds_edits(self, slots: list[Slot]) -> bool:
        """Call as these are about to be stepped. A GPU's answer comes a few steps late."""
        for slot in slots:
            expected = self._expected.pop(slot, None)
            if expected is None or slot.idle or (grad := slot.flat_grad()) is None:
                continue
            factor = grad.float().norm() / expected
            usual = self._factors.get(slot, factor)
            # A gradient of zeros, or one that overflowed, says nothing.
            self._factors[slot] = torch.where(usual.isfinite(), usual, factor)
            tolerance = _TOLERANCE + 2 * torch.finfo(grad.dtype).eps
            self._verdicts.append(Readout((factor - usual).abs() > tolerance * usual))
        while self._verdicts and self._verdicts[0].has_arrived():
            if self._verdicts.popleft().wait():
                return True
        return False
