"""Notice a script that edits gradients between the hook and the optimizer's step."""

from collections.abc import Callable

import torch
from torch import Tensor

from thinwire.sync.exchange import Step
from thinwire.sync.slots import Slot

_WATCHED_TENSORS = 4
_TOLERANCE = 1e-3
_COMPARISONS_BETWEEN_DEVICE_READS = 64


class TamperCheck:
    """Watches the norms of the smallest matrices: clipping scales them all, so that is enough."""

    def __init__(self, slots: list[Slot], on_edit: Callable[[], None]) -> None:
        """`on_edit` is called at most once."""
        self._on_edit = on_edit
        matrices = sorted((slot for slot in slots if not slot.is_vector), key=lambda s: s.numel)
        self._watched = set(matrices[:_WATCHED_TENSORS])
        self._expected: dict[Slot, Tensor] = {}
        self._changed: Tensor | bool = False
        self._comparisons = 0

    def record(self, slot: Slot, grad: Tensor, step: Step) -> None:
        if slot in self._watched:
            self._expected[slot] = grad.float().norm() / step.loss_scale

    def compare(self, slot: Slot) -> None:
        expected = self._expected.pop(slot, None)
        if expected is None or slot.idle or (grad := slot.flat_grad()) is None:
            return
        tolerance = _TOLERANCE + torch.finfo(grad.dtype).eps
        self._changed |= (grad.float().norm() - expected).abs() > tolerance * expected
        self._comparisons += 1
        # Reading the flag waits on a GPU, so there it is read only at first, and now and then.
        is_early = self._comparisons <= 2 * _WATCHED_TENSORS
        due = grad.is_cpu or is_early or self._comparisons % _COMPARISONS_BETWEEN_DEVICE_READS == 0
        if due and self._changed:
            self._watched, self._expected = set(), {}
            self._on_edit()

    def compare_all(self) -> None:
        for slot in list(self._expected):
            self.compare(slot)
