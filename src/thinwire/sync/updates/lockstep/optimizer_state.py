"""Take moments over from the script's optimizers, and give them back whenever they are asked for.

An optimizer holds none while its steps are taken for it, which is what pays for the residual.
"""

from collections.abc import Mapping
from typing import Any
from weakref import ReferenceType, WeakSet, ref

import torch
from torch.optim import Optimizer

from thinwire.sync.context import Context, Group
from thinwire.sync.optimizers import WeakHook, groups_in
from thinwire.sync.params import Key, ParamState
from thinwire.sync.updates.lockstep import adam_family, moments
from thinwire.sync.updates.lockstep.adam_family import Coefficients, State


class OptimizerState:
    def __init__(self, context: Context) -> None:
        self._states = {param: param.state for param in context.params}
        """A method that replaces this one gives the parameters other dicts."""
        self._owners: dict[ParamState, ReferenceType[Optimizer]] = {}
        self._hooked: WeakSet[Optimizer] = WeakSet()
        self.latest: dict[ParamState, Coefficients] = {}
        """Of each parameter whose last step was taken here."""

    def begin_step(self, optimizer: Optimizer, groups: Mapping[ParamState, Group]) -> None:
        """Count a step for each, after taking up whatever the optimizer has of its own."""
        if optimizer not in self._hooked:
            self._hooked.add(optimizer)
            optimizer.register_state_dict_post_hook(WeakHook(self._fill_in), prepend=True)
        known: dict[tuple[int, int], Coefficients] = {}
        for param, group in groups.items():
            if param in self._owners and self._owners[param]() is not optimizer:
                self.give_back(param)
            steps = self._take_up(optimizer, param, group) + 1
            if (key := (id(group), steps)) not in known:
                known[key] = adam_family.coefficients(optimizer, group, steps)
            self._owners[param], self.latest[param] = ref(optimizer), known[key]

    def give_back(self, param: ParamState) -> None:
        """Leave the parameter's optimizer able to go on by itself."""
        optimizer = self._owners.pop(param)() if param in self._owners else None
        if optimizer and not optimizer.state.get(param.tensor):
            for group in groups_in(optimizer, [param]).values():
                optimizer.state[param.tensor] = self._made(optimizer, param, group)
        self.latest.pop(param, None)

    def progress(self) -> dict[str, list[Any]]:
        return {param.name: list(each) for param, each in self.latest.items()}

    def resume(self, saved: Mapping[str, list[Any]]) -> None:
        self.latest.clear()
        self.latest |= {p: Coefficients(*saved[p.name]) for p in self._states if p.name in saved}
        self._owners = {p: owner for p, owner in self._owners.items() if p in self.latest}

    def _take_up(self, optimizer: Optimizer, param: ParamState, group: Group) -> int:
        """Return the steps so far. A state that was made from ours, and is as old, is dropped."""
        steps = self.latest[param].steps if param in self.latest else 0
        # An empty entry stays, since torch's own checkpoints step an optimizer that has none.
        state, optimizer.state[param.tensor] = optimizer.state[param.tensor], {}
        if state and int(state["step"]) not in (0, steps):
            squares, owed = adam_family.read_state(optimizer, group, state)
            moments.set_entrywise(param, squares)
            param.state[Key.RESIDUAL].copy_(owed)
            return int(state["step"])
        return 0 if state and not int(state["step"]) else steps

    def _fill_in(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        owned = {p.tensor: p for p, owner in self._owners.items() if owner() is optimizer}
        for group, numbered in zip(optimizer.param_groups, saved["param_groups"], strict=True):
            for tensor, number in zip(group["params"], numbered["params"], strict=True):
                if tensor in owned and not saved["state"].get(number):
                    saved["state"][number] = self._made(optimizer, owned[tensor], group)

    @torch.no_grad()
    def _made(self, optimizer: Optimizer, param: ParamState, group: Group) -> State:
        squares, steps = moments.entrywise(param, self._states[param]), self.latest[param].steps
        return adam_family.make_state(optimizer, group, param.tensor, steps, squares)
