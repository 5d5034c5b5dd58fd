"""Notice a script that edits DGC's gradients between the hook and the optimizer's step."""

import torch
from torch import Tensor

from thinwire.errors import warn
from thinwire.sync.exchange import Step
from thinwire.sync.slots import Slot

_WATCHED_TENSORS = 4
_WATCHED_ENTRIES = 1 << 15
_COMPARISONS_BETWEEN_DEVICE_READS = 64


class TamperCheck:
    """Watches the start of a few gradients: clipping scales them all, so that is enough."""

    def __init__(self, slots: list[Slot]) -> None:
        matrices = [slot for slot in slots if not slot.is_vector]
        self._watched = set(matrices[:: max(len(matrices) // _WATCHED_TENSORS, 1)])
        self._expected: dict[Slot, Tensor] = {}
        self._changed: Tensor | bool = False
        self._comparisons = 0

    def record(self, slot: Slot, grad: Tensor, step: Step) -> None:
        if slot in self._watched:
            self._expected[slot] = grad[:_WATCHED_ENTRIES] / step.loss_scale

    def compare(self, slot: Slot) -> None:
        expected, grad = self._expected.pop(slot, None), slot.flat_grad()
        if expected is None or grad is None or slot.idle:
            return
        limits = torch.finfo(grad.dtype)
        gap = (grad[:_WATCHED_ENTRIES] - expected).abs_()
        self._changed |= (gap > expected.abs_().mul_(4 * limits.eps).add_(limits.tiny)).any()
        self._comparisons += 1
        # Reading the flag waits on a GPU, so there it is read only now and then.
        due = grad.is_cpu or self._comparisons % _COMPARISONS_BETWEEN_DEVICE_READS == 0
        if due and self._changed:
            self._watched, self._expected = set(), {}
            warn(
                "gradients changed between backward() and optimizer.step(). Under dgc, .grad holds "
                "momentum gathered over many steps, so clip_grad_norm_ clips the wrong quantity: "
                "remove it and use 'dgc:clip=MAX_NORM'. If you use a GradScaler, pass it as "
                "compress(..., scaler=scaler)."
            )
