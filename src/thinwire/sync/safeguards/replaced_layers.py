"""Drop the unsent gradients of a layer whose weights the script has replaced.

Under a sparse method they are worth hundreds of steps. Dense training would have applied them to
the old weights, so they must not land on the new ones.
"""

import itertools
from collections import deque

import torch
from torch import Tensor
from torch.optim import Optimizer

from thinwire.comm.timing import HostCopy
from thinwire.sync.context import Context
from thinwire.sync.events import Listener
from thinwire.sync.optimizers import groups_in
from thinwire.sync.params import ParamState
from thinwire.sync.safeguards import fingerprints
from thinwire.sync.torch_internals import for_each

_REPLACED = 0.5
"""Weights that move by this share of their norm are new. Clamping and decay move them less."""


class ReplacedLayers(Listener):
    """Compares a sample of the weights in each backward pass with those from before.

    New weights are far both from where the last step left them and from where the last pass found
    them. A mask that is applied again after each step moves them back, and so does not count.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._after_step: dict[tuple[ParamState, ...], Tensor] = {}
        self._in_last_pass: dict[tuple[ParamState, ...], Tensor] = {}
        self._verdicts: deque[tuple[tuple[ParamState, ...], HostCopy]] = deque()
        self._is_watching = False

    def after_step(self, optimizer: Optimizer) -> None:
        if self._is_watching and (params := tuple(groups_in(optimizer, self._context.params))):
            for others in [key for key in self._after_step if key != params]:
                if not set(others).isdisjoint(params):  # That optimizer has been replaced.
                    del self._after_step[others]
                    self._in_last_pass.pop(others, None)
            self._after_step[params] = fingerprints.sample(params)

    @torch.no_grad()
    def begin(self) -> None:
        self._is_watching = True
        for params, stepped in self._after_step.items():
            present = fingerprints.sample(params)
            earlier = torch.stack([stepped, self._in_last_pass.get(params, stepped)])
            is_far = (present - earlier).norm(dim=2) > _REPLACED * earlier.norm(dim=2)
            self._verdicts.append((params, HostCopy(is_far.all(dim=0))))
            self._after_step[params] = self._in_last_pass[params] = present
        while self._verdicts and self._verdicts[0][1].has_arrived():
            params, verdict = self._verdicts.popleft()
            replaced = itertools.compress(params, verdict.wait().tolist())
            for_each("mul_", [tensor for param in replaced for tensor in param.owed()], 0)

    def forget(self) -> None:
        """State that has just been loaded belongs to the weights that are loaded with it."""
        self._after_step, self._in_last_pass, self._is_watching = {}, {}, False
        self._verdicts.clear()
