"""DeMo and 1-bit Adam, which take the step in the optimizer's place, alike on every rank."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, Optimizer

from thinwire.errors import UsageError
from thinwire.sync.costs import Traffic
from thinwire.sync.exchange import Exchange, Group, Step, Uncompressed
from thinwire.sync.pipeline import Pipeline, Stages, Until
from thinwire.sync.slots import Bucket, Slot, in_batches, plain_arithmetic
from thinwire.sync.stepping import Arguments, HiddenGradients, groups_in, run_closure
from thinwire.sync.updates.local import Local, through


class _Takeover(Local):
    def __init__(self, exchange: Exchange, name: str) -> None:
        super().__init__(exchange.site, name)
        self.collective = exchange.collective
        self._exchange = exchange
        self._hidden = HiddenGradients()
        for optimizer in dict.fromkeys(optimizer for optimizer, _, _ in self.site.memberships()):
            self._require_suitable(optimizer)

    @abstractmethod
    def _offer(self, slot: Slot, grad: Tensor, group: Group, state: dict[str, Any]) -> Tensor:
        """What to send, as a new tensor. `grad` is flat, and only to be read."""

    @abstractmethod
    def _descend(self, slot: Slot, agreed: Tensor, group: Group, state: dict[str, Any]) -> None: ...

    def traffic(self) -> Traffic:
        return self._exchange.traffic()

    def before_step(self, optimizer: Optimizer, arguments: Arguments) -> Arguments:
        if not (groups := groups_in(optimizer, self.site.slots)):
            return arguments
        arguments = run_closure(*arguments)
        self._hidden.forget()
        # DDP gives a parameter a gradient on all ranks or on none.
        slots = [s for s in groups if s in self._unstepped and s.param.grad is not None]
        self._unstepped -= groups.keys()
        # A GradScaler leaves it to a fused optimizer to skip a step, and to unscale.
        if not slots or getattr(optimizer, "found_inf", False):
            return arguments
        self._require_suitable(optimizer)
        pipeline = Pipeline()
        with plain_arithmetic(self.site.device):
            for batch in in_batches(slots):
                pipeline.start(self._step({slot: groups[slot] for slot in batch}, optimizer))
            pipeline.drain()
        for slot in slots:
            self._hidden.hide(slot.param)
        return arguments

    def after_step(self, optimizer: Optimizer) -> None:
        self._hidden.restore()

    def retire(self) -> None:
        self.stop_listening()

    def _require_suitable(self, optimizer: Optimizer) -> None:
        pass

    def _step(self, groups: dict[Slot, Group], optimizer: Optimizer) -> Stages:
        offers = {}
        for slot, group in groups.items():
            grad = slot.flat_grad()
            assert grad is not None
            grad = -grad.float() if group.get("maximize") else grad.float()
            if (scale := getattr(optimizer, "grad_scale", None)) is not None:
                grad = grad / scale
            offers[slot] = self._offer(slot, grad, group, optimizer.state.get(slot.param, {}))
        for _ in through(self._exchange, offers):
            yield Until.NEXT_BUCKET  # So that only two batches of offers exist at a time.
        for slot, group in groups.items():
            self._descend(slot, offers[slot], group, optimizer.state.get(slot.param, {}))


class DecoupledMomentum(_Takeover):
    """The momentum is the exchange's residual. The optimizer lends only its rate and decay."""

    def _offer(self, slot: Slot, grad: Tensor, group: Group, state: dict[str, Any]) -> Tensor:
        return grad * float(group["lr"])

    def _descend(self, slot: Slot, agreed: Tensor, group: Group, state: dict[str, Any]) -> None:
        rate = float(group["lr"])
        signs = torch.where(agreed.isnan(), agreed, agreed.sign())
        slot.param.mul_(1 - rate * group.get("weight_decay", 0))
        slot.param.sub_(slot.shaped(signs.mul_(rate)))


class OneBitMomentum(_Takeover):
    """Adam runs as it is until `freeze_step`. Its variance and its step count then stay fixed."""

    def __init__(self, exchange: Exchange, name: str, *, freeze_step: int) -> None:
        super().__init__(exchange, name)
        self._freeze_step = freeze_step
        self._dense = Uncompressed(self.site)
        self.keeps_gradients_local = False

    def begin(self, step: Step) -> None:
        super().begin(step)
        self.keeps_gradients_local = step.index >= self._freeze_step
        self.collective = (self._exchange if self.keeps_gradients_local else self._dense).collective

    def run(self, bucket: Bucket, step: Step) -> Stages:
        if not self.keeps_gradients_local:
            yield from self._dense.run(bucket, step)

    def _require_suitable(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Adam) or any(g["amsgrad"] for g in optimizer.param_groups):
            kind = "amsgrad" if isinstance(optimizer, Adam) else type(optimizer).__name__
            raise UsageError(
                f"{self.name} works only with torch.optim.Adam and AdamW, not {kind}; use 'int8'"
            )

    def _offer(self, slot: Slot, grad: Tensor, group: Group, state: dict[str, Any]) -> Tensor:
        if not state:
            raise UsageError(
                f"{self.name} has frozen the variance, but Adam has none for {slot.name}. Raise "
                "freeze_step until every parameter has had a step, and resume with the "
                "optimizer's state as well as the wire's"
            )
        if group["weight_decay"] and not group["decoupled_weight_decay"]:
            grad = grad + slot.flatten(slot.param) * group["weight_decay"]
        momentum = slot.flatten(state["exp_avg"]).float().lerp(grad, 1 - group["betas"][0])
        return momentum.masked_fill_(slot.flatten(state["exp_avg_sq"]) == 0, 0)

    def _descend(self, slot: Slot, agreed: Tensor, group: Group, state: dict[str, Any]) -> None:
        rate, variance = float(group["lr"]), state["exp_avg_sq"]
        # One bit cannot say zero, and without a variance any other momentum would be huge.
        momentum = state["exp_avg"].copy_(slot.shaped(agreed).masked_fill_(variance == 0, 0))
        if group["decoupled_weight_decay"]:
            slot.param.mul_(1 - rate * group["weight_decay"])
        deviation = (variance / (1 - group["betas"][1] ** state["step"])).sqrt_().add_(group["eps"])
        slot.param.sub_((momentum / deviation).mul_(rate))
