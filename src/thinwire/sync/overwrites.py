"""Drop the unsent gradients of a layer whose weights the script has replaced.

Under a sparse method they are worth hundreds of steps. Dense training would have applied them to
the old weights, so they must not land on the new ones.
"""

from collections import deque

import torch
from torch import Tensor
from torch.optim import Optimizer

from thinwire.sync import fingerprints
from thinwire.sync.exchange import Site
from thinwire.sync.slots import Slot
from thinwire.sync.stepping import StepListener, groups_in
from thinwire.sync.stopwatch import Readout
from thinwire.sync.torch_internals import for_each

_REPLACED = 0.5
"""Weights that move by this share of their norm are new. Clamping and decay move them less."""

_OWED = ("residual", "velocity")


class Overwrites(StepListener):
    """Compares a sample of the weights in each backward pass with those from before.

    New weights are far both from where the last step left them and from where the last pass found
    them. A mask that is applied again after each step moves them back, and so does not count.
    """

    def __init__(self, site: Site) -> None:
        self._site = site
        self._after_step: dict[tuple[Slot, ...], Tensor] = {}
        self._in_last_pass: dict[tuple[Slot, ...], Tensor] = {}
        self._verdicts: deque[tuple[tuple[Slot, ...], Readout]] = deque()
        self.listen()
        site.cleanup.callback(self.stop_listening)

    def after_step(self, optimizer: Optimizer) -> None:
        if slots := tuple(groups_in(optimizer, self._site.slots)):
            for others in [key for key in self._after_step if key != slots]:
                if not set(others).isdisjoint(slots):  # That optimizer has been replaced.
                    del self._after_step[others]
                    self._in_last_pass.pop(others, None)
            self._after_step[slots] = fingerprints.sample(slots)

    @torch.no_grad()
    def begin(self) -> None:
        for slots, stepped in self._after_step.items():
            present = fingerprints.sample(slots)
            earlier = torch.stack([stepped, self._in_last_pass.get(slots, stepped)])
            is_far = (present - earlier).norm(dim=2) > _REPLACED * earlier.norm(dim=2)
            self._verdicts.append((slots, Readout(is_far.all(dim=0))))
            self._after_step[slots] = self._in_last_pass[slots] = present
        while self._verdicts and self._verdicts[0][1].has_arrived():
            slots, verdict = self._verdicts.popleft()
            replaced = [
                s for s, is_new in zip(slots, verdict.wait().tolist(), strict=True) if is_new
            ]
            for_each("mul_", [s.state[key] for s in replaced for key in _OWED if key in s.state], 0)

    def forget(self) -> None:
        """State that has just been loaded belongs to the weights that are loaded with it."""
        self._after_step, self._in_last_pass = {}, {}
        self._verdicts.clear()
