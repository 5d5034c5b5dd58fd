"""What a wire is attached to: something that hands each backward pass's buckets to an engine."""

from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from thinwire.comm import membership
from thinwire.sync.engine import Engine
from thinwire.sync.params import ParamState


class Frontend:
    """As it stands, a wrapped optimizer, which fills buckets itself and sends nothing else."""

    wrapping = "the optimizer was wrapped"
    after_unfreezing = "wrap the optimizer again"
    """Advice for a script that trains a parameter which is not exchanged."""
    ddp: Any = None
    """A weak proxy, if this is a DDP model."""
    shard_group: dist.ProcessGroup | None = None
    """The ranks that hold the other shards of the model."""
    seat: str | None = None
    """This rank's place on the mesh of a sharded model, whose shards all have one shape."""

    def __init__(
        self,
        params: list[ParamState],
        frozen: dict[str, Tensor],
        group: dist.ProcessGroup,
        device: torch.device,
    ) -> None:
        self.params, self.frozen, self.device = params, frozen, device
        self.members = membership.of(group)
        # Were DDP the last to hold it, gloo's threads would be joined under the GIL, and deadlock.
        self._kept_alive = group
        self.cleanup = ExitStack()
        self.gradient_bytes = sum(param.tensor.nbytes for param in params)
        """Of the latest step, uncompressed."""

    def connect(self, engine: Engine) -> None:
        """Hand it every backward pass from now on."""

    def follow_members(self) -> None:
        """The job has a new process group."""

    def check_step(self) -> None:
        """Raise if the step that is starting cannot be exchanged."""

    def take_buffer_counts(self) -> tuple[int, int]:
        """The bytes sent for buffers since the last call, and what stock DDP would have sent."""
        return 0, 0
