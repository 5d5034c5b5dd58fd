"""DeMo and 1-bit Adam, which take the step in the optimizer's place, alike on every rank."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, Optimizer

from thinwire.comm.costs import Traffic
from thinwire.comm.pipeline import Pipeline, Stages, Until
from thinwire.errors import UsageError
from thinwire.sync.context import Group
from thinwire.sync.events import Arguments
from thinwire.sync.optimizers import HiddenGradients, groups_in, run_closure
from thinwire.sync.params import ParamState, in_batches, plain_arithmetic
from thinwire.sync.strategy import Reducer, Step
from thinwire.sync.updates.local_gradients import LocalGradientsRule

_State = dict[str, Any]
"""The optimizer's, for one parameter."""


class _ReplacedStep(LocalGradientsRule):
    def __init__(self, reducer: Reducer, name: str) -> None:
        super().__init__(reducer.context, name)
        self.traits = replace(self.traits, collective=reducer.traits.collective, holds_backlog=True)
        self._reducer = reducer
        self._hidden = HiddenGradients()
        for optimizer in dict.fromkeys(optimizer for optimizer, _ in self.context.optimized()):
            self._require_suitable(optimizer)

    @abstractmethod
    def _offer(self, param: ParamState, grad: Tensor, group: Group, state: _State) -> Tensor:
        """What to send, as a new tensor. `grad` is flat, and only to be read."""

    @abstractmethod
    def _descend(self, param: ParamState, agreed: Tensor, group: Group, state: _State) -> None: ...

    def traffic(self) -> Traffic | None:
        return self._reducer.traffic()

    def before_step(self, optimizer: Optimizer, arguments: Arguments) -> Arguments:
        if not (groups := groups_in(optimizer, self.context.params)):
            return arguments
        arguments = run_closure(*arguments)
        self._hidden.forget()
        # DDP gives a parameter a gradient on all ranks or on none.
        params = [p for p in groups if p in self._unstepped and p.tensor.grad is not None]
        self._unstepped -= groups.keys()
        # A GradScaler leaves it to a fused optimizer to skip a step, and to unscale.
        if not params or getattr(optimizer, "found_inf", False):
            return arguments
        self._require_suitable(optimizer)
        pipeline = Pipeline()
        with plain_arithmetic(self.context.device):
            for batch in in_batches(params):
                pipeline.start(self._step({param: groups[param] for param in batch}, optimizer))
            pipeline.drain()
        for param in params:
            self._hidden.hide(param.tensor)
        return arguments

    def after_step(self, optimizer: Optimizer) -> None:
        self._hidden.restore()

    def _require_suitable(self, optimizer: Optimizer) -> None:
        pass

    def _step(self, groups: dict[ParamState, Group], optimizer: Optimizer) -> Stages:
        offers = {}
        for param, group in groups.items():
            grad = param.flat_grad()
            assert grad is not None
            grad = -grad.float() if group.get("maximize") else grad.float()
            if (scale := getattr(optimizer, "grad_scale", None)) is not None:
                grad = grad / scale
            offers[param] = self._offer(param, grad, group, optimizer.state.get(param.tensor, {}))
        for _ in self._reducer.reduce(offers, Step()):
            yield Until.NEXT_BUCKET  # So that only two batches of offers exist at a time.
        for param, group in groups.items():
            self._descend(param, offers[param], group, optimizer.state.get(param.tensor, {}))


class DecoupledMomentum(_ReplacedStep):
    """The momentum is the reducer's residual. The optimizer lends only its rate and decay."""

    def _offer(self, param: ParamState, grad: Tensor, group: Group, state: _State) -> Tensor:
        return grad * float(group["lr"])

    def _descend(self, param: ParamState, agreed: Tensor, group: Group, state: _State) -> None:
        rate = float(group["lr"])
        signs = torch.where(agreed.isnan(), agreed, agreed.sign())
        param.tensor.mul_(1 - rate * group.get("weight_decay", 0))
        param.tensor.sub_(param.shaped(signs.mul_(rate)))


class OneBitMomentum(_ReplacedStep):
    """Adam runs as it is until `freeze_step`. Its variance and its step count then stay fixed."""

    def __init__(self, reducer: Reducer, name: str, *, freeze_step: int) -> None:
        super().__init__(reducer, name)
        self._freeze_step = freeze_step
        self._when_frozen = self.traits
        self._at_first = replace(self.traits, keeps_gradients_local=False, collective=None)
        self.traits = self._at_first

    def begin(self, step: Step) -> None:
        super().begin(step)
        self.traits = self._when_frozen if step.index >= self._freeze_step else self._at_first

    def _require_suitable(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Adam) or any(g["amsgrad"] for g in optimizer.param_groups):
            kind = "amsgrad" if isinstance(optimizer, Adam) else type(optimizer).__name__
            raise UsageError(
                f"{self.name} works only with torch.optim.Adam and AdamW, not {kind}; use 'int8'"
            )

    def _offer(self, param: ParamState, grad: Tensor, group: Group, state: _State) -> Tensor:
        if not state:
            raise UsageError(
                f"{self.name} has frozen the variance, but Adam has none for {param.name}. Raise "
                "freeze_step until every parameter has had a step, and resume with the "
                "optimizer's state as well as the wire's"
            )
        if group["weight_decay"] and not group["decoupled_weight_decay"]:
            grad = grad + param.flatten(param.tensor) * group["weight_decay"]
        momentum = param.flatten(state["exp_avg"]).float().lerp(grad, 1 - group["betas"][0])
        return momentum.masked_fill_(param.flatten(state["exp_avg_sq"]) == 0, 0)

    def _descend(self, param: ParamState, agreed: Tensor, group: Group, state: _State) -> None:
        rate, variance = float(group["lr"]), state["exp_avg_sq"]
        # One bit cannot say zero, and without a variance any other momentum would be huge.
        momentum = state["exp_avg"].copy_(param.shaped(agreed).masked_fill_(variance == 0, 0))
        if group["decoupled_weight_decay"]:
            param.tensor.mul_(1 - rate * group["weight_decay"])
        deviation = (variance / (1 - group["betas"][1] ** state["step"])).sqrt_().add_(group["eps"])
        param.tensor.sub_((momentum / deviation).mul_(rate))
