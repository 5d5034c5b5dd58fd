"""Notice a script that edits gradients between the hook and the optimizer's step."""

from collections import deque

import torch
from torch import Tensor

from thinwire.comm.timing import HostCopy
from thinwire.sync.params import ParamState
from thinwire.sync.strategy import Step

_WATCHED_TENSORS = 4
_TOLERANCE = 1e-3


class GradientEditCheck:
    """Watches the norms of the smallest matrices: clipping scales them all, so that is enough.

    A factor that is the same in every step, as when a sum becomes a mean, is only another rate.
    """

    def __init__(self, params: list[ParamState]) -> None:
        matrices = sorted((param for param in params if not param.is_vector), key=lambda p: p.numel)
        self._watched = set(matrices[:_WATCHED_TENSORS])
        self._expected: dict[ParamState, Tensor] = {}
        self._factors: dict[ParamState, Tensor] = {}
        self._verdicts: deque[HostCopy] = deque()

    def record(self, param: ParamState, grad: Tensor, step: Step) -> None:
        if param in self._watched:
            self._expected[param] = grad.float().norm() / step.loss_scale

    def finds_edits(self, params: list[ParamState]) -> bool:
        """Call as these are about to be stepped. A GPU's answer comes a few steps late."""
        for param in params:
            expected = self._expected.pop(param, None)
            if expected is None or param.idle or (grad := param.flat_grad()) is None:
                continue
            factor = grad.float().norm() / expected
            usual = self._factors.get(param, factor)
            # A gradient of zeros, or one that overflowed, says nothing.
            self._factors[param] = torch.where(usual.isfinite(), usual, factor)
            tolerance = _TOLERANCE + 2 * torch.finfo(grad.dtype).eps
            self._verdicts.append(HostCopy((factor - usual).abs() > tolerance * usual))
        while self._verdicts and self._verdicts[0].has_arrived():
            if self._verdicts.popleft().wait():
                return True
        return False
