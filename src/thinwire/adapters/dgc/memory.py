"""`dgc.memory`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from thinwire.adapters.live_settings import Stores
from thinwire.comm.channel import Channel
from thinwire.comm.pipeline import Stages
from thinwire.errors import UsageError
from thinwire.sync.params import Tensors
from thinwire.sync.strategy import Step


class Memory:
    """No memory: what is not sent is lost."""

    @staticmethod
    def initialize(*_: object) -> None:
        """There is nothing to set up."""

    @staticmethod
    def state_dict() -> Any:
        return None

    @staticmethod
    def load_state_dict(_: Any) -> None:
        """There is nothing to load."""


class DGCSGDMemory:
    """Each rank's momentum and unsent gradients. Every rank must save its own."""

    def __init__(
        self,
        momentum: float = 0.9,
        nesterov: bool = False,
        gradient_clipping: Callable[[Tensor], Tensor | None] | None = None,
        momentum_masking: bool = True,
    ) -> None:
        if gradient_clipping and not callable(gradient_clipping):
            raise UsageError(
                "gradient_clipping takes a function of the gradient, such as "
                "functools.partial(dgc.clip_grad.clip_grad_norm_, max_norm=1)"
            )
        self.momentum, self.nesterov = momentum, nesterov
        self.gradient_clipping, self.momentum_masking = gradient_clipping, momentum_masking
        self.momentums: dict[str, Tensor] = {}
        self.velocities: dict[str, Tensor] = {}

    def initialize(self, named_parameters: Iterable[tuple[str, Tensor]]) -> None:
        for name, tensor in named_parameters:
            self.momentums[name] = torch.zeros_like(tensor, dtype=torch.float32)
            self.velocities[name] = torch.zeros_like(tensor, dtype=torch.float32)

    def state_dict(self) -> dict[str, dict[str, Tensor]]:
        momentums = {name: each * self._stored_scale for name, each in self.momentums.items()}
        return {"momentums": momentums, "velocities": dict(self.velocities)}

    def load_state_dict(self, state_dict: Mapping[str, Mapping[str, Tensor]]) -> None:
        if not isinstance(state_dict, Mapping) or {"momentums", "velocities"} - state_dict.keys():
            raise UsageError("this is not the result of DGCSGDMemory.state_dict()")
        for name, saved in state_dict["momentums"].items():
            self.momentums[name] = saved / self._stored_scale
        self.velocities |= {name: each.clone() for name, each in state_dict["velocities"].items()}

    @property
    def _stored_scale(self) -> float:
        """Under Nesterov, DGC's own checkpoints hold the momentum after its next decay."""
        return (self.nesterov and self.momentum) or 1.0

    def _stores(self) -> Stores:
        return {"velocity": self.momentums, "residual": self.velocities}

    def _clip(self, bucket: Tensors, step: Step, channel: Channel) -> Stages:
        assert self.gradient_clipping
        for param, flat in bucket.items():
            grad = param.shaped(flat) / step.loss_scale
            clipped = self.gradient_clipping(grad)
            # Clipping by value would hide an overflow from a GradScaler.
            alarm = flat.sum(dtype=torch.float32) * 0
            param.shaped(flat).copy_(
                (grad if clipped is None else clipped) * step.loss_scale + alarm
            )
        yield from ()
