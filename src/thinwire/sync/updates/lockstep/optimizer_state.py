"""Take moments over from the script's optimizers, and give them back whenever they are asked for.

An optimizer holds none while its steps are taken for it, which is what pays for the residual.
"""

import functools
from collections.abc import Mapping
from typing import Any
from weakref import ReferenceType, WeakSet, ref

import torch
from torch.optim import Optimizer

from thinwire.sync.context import Context, Group
from thinwire.sync.optimizers import WeakHook, groups_in
from thinwire.sync.params import Key, ParamState
from thinwire.sync.updates.lockstep import moments, optimizers
from thinwire.sync.updates.lockstep.optimizers import Coefficients, State


class OptimizerState:
    def __init__(self, context: Context) -> None:
        self._states = {param: param.state for param in context.params}
        """A method that replaces this one gives the parameters other dicts."""
        self._owners: dict[ParamState, ReferenceType[Optimizer]] = {}
        self._hooked: WeakSet[Optimizer] = WeakSet()
        self.latest: dict[ParamState, Coefficients] = {}
        """Of each parameter whose last step was taken here."""

    def begin_step(
        self, optimizer: Optimizer, groups: Mapping[ParamState, Group]
    ) -> list[ParamState]:
        """Count a step for each. Return those that start over from the optimizer's own state."""
        if optimizer not in self._hooked:
            self._hooked.add(optimizer)
            optimizer.register_state_dict_post_hook(WeakHook(self._fill_in), prepend=True)
        coefficients = functools.cache(
            lambda number, steps: optimizers.coefficients(optimizer, by_id[number], steps)
        )
        by_id, restarted = {id(group): group for group in groups.values()}, []
        for param, group in groups.items():
            if param in self._owners and self._owners[param]() is not optimizer:
                self.give_back(param)
                param.state[Key.RESIDUAL].zero_()
            steps = self.latest[param].steps if param in self.latest else 0
            if coefficients(id(group), steps + 1).content != "gradients":
                earlier, steps = steps, self._take_up(optimizer, param, group, steps)
                restarted += [param] * (steps != earlier)
            restarted += [param] * (param not in self.latest)
            self._owners[param] = ref(optimizer)
            self.latest[param] = coefficients(id(group), steps + 1)
        return restarted

    def give_back(self, param: ParamState) -> None:
        """Leave the parameter's optimizer able to go on by itself."""
        optimizer = self._owners.pop(param)() if param in self._owners else None
        if optimizer and self._holds_moments(param) and not optimizer.state.get(param.tensor):
            for group in groups_in(optimizer, [param]).values():
                optimizer.state[param.tensor] = self._made(optimizer, param, group)
        self.latest.pop(param, None)

    def progress(self) -> dict[str, list[Any]]:
        return {param.name: list(each) for param, each in self.latest.items()}

    def resume(self, saved: Mapping[str, list[Any]]) -> None:
        self.latest.clear()
        self.latest |= {p: Coefficients(*saved[p.name]) for p in self._states if p.name in saved}
        self._owners = {p: owner for p, owner in self._owners.items() if p in self.latest}

    def _holds_moments(self, param: ParamState) -> bool:
        return self.latest[param].content != "gradients"

    def _take_up(self, optimizer: Optimizer, param: ParamState, group: Group, steps: int) -> int:
        """Return the steps so far. A state that was made from ours, and is as old, is dropped."""
        # An empty entry stays, since torch's own checkpoints step an optimizer that has none.
        state, optimizer.state[param.tensor] = optimizer.state[param.tensor], {}
        stored = int(state["step"]) if state else steps
        if not stored:
            param.state[Key.RESIDUAL].zero_()
        elif stored != steps:
            squares, owed = optimizers.read_state(optimizer, group, state)
            moments.set_entrywise(param, squares)
            param.state[Key.RESIDUAL].copy_(owed)
        return stored

    def _fill_in(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        params = (param for param, owner in self._owners.items() if owner() is optimizer)
        owned = {param.tensor: param for param in params if self._holds_moments(param)}
        for group, numbered in zip(optimizer.param_groups, saved["param_groups"], strict=True):
            for tensor, number in zip(group["params"], numbered["params"], strict=True):
                if tensor in owned and not saved["state"].get(number):
                    saved["state"][number] = self._made(optimizer, owned[tensor], group)

    @torch.no_grad()
    def _made(self, optimizer: Optimizer, param: ParamState, group: Group) -> State:
        squares, steps = moments.entrywise(param, self._states[param]), self.latest[param].steps
        return optimizers.make_state(optimizer, group, param.tensor, steps, squares)
