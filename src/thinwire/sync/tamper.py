"""Notice a script that edits gradients between the hook and the optimizer's step."""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from thinwire.sync.exchange import Step
from thinwire.sync.slots import Slot
from thinwire.sync.stopwatch import Readout

_WATCHED_TENSORS = 4
_TOLERANCE = 1e-3


class TamperCheck:
    """Watches the norms of the smallest matrices: clipping scales them all, so that is enough."""

    def __init__(self, slots: list[Slot], on_edit: Callable[[], None]) -> None:
        """`on_edit` is called at most once."""
        self._on_edit = on_edit
        matrices = sorted((slot for slot in slots if not slot.is_vector), key=lambda s: s.numel)
        self._watched = set(matrices[:_WATCHED_TENSORS])
        self._expected: dict[Slot, Tensor] = {}
        self._verdicts: deque[Readout] = deque()

    def record(self, slot: Slot, grad: Tensor, step: Step) -> None:
        if slot in self._watched:
            self._expected[slot] = grad.float().norm() / step.loss_scale

    def compare(self, slot: Slot) -> None:
        expected = self._expected.pop(slot, None)
        if expected is None or slot.idle or (grad := slot.flat_grad()) is None:
            return
        tolerance = _TOLERANCE + torch.finfo(grad.dtype).eps
        self._verdicts.append(
            Readout((grad.float().norm() - expected).abs() > tolerance * expected)
        )
        while self._verdicts and self._verdicts[0].has_arrived():
            if self._verdicts.popleft().wait():
                self._watched, self._expected, self._verdicts = set(), {}, deque()
                self._on_edit()

    def compare_all(self) -> None:
        for slot in list(self._expected):
            self.compare(slot)
