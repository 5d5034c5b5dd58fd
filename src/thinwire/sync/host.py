"""What a wire is attached to: a DDP model, or a front end that fills buckets itself."""

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from thinwire.sync import limits, torch_internals
from thinwire.sync.slots import Slot


class Host:
    """As it stands, a wrapped optimizer, which sends nothing but gradients."""

    wrapping = "the optimizer was wrapped"
    after_unfreezing = "wrap the optimizer again"
    """Advice for a script that trains a parameter which is not exchanged."""
    ddp: Any = None
    """A weak proxy, if this is a DDP model."""
    beside: dist.ProcessGroup | None = None
    """The ranks that hold the other shards of the model."""

    def __init__(
        self,
        slots: list[Slot],
        frozen: dict[str, Tensor],
        group: dist.ProcessGroup,
        device: torch.device,
    ) -> None:
        self.slots = slots
        self.frozen = frozen
        self.group = group
        self.device = device

    def check_step(self) -> None:
        """Raise if the step that is starting cannot be exchanged."""

    def buffer_bytes(self) -> int:
        """What the host itself sends for each step, beside the gradients."""
        return 0


class DdpHost(Host):
    wrapping = "DDP wrapped the model"
    after_unfreezing = "wrap the model again and call compress() on the new wrapper"

    def __init__(self, ddp: DistributedDataParallel) -> None:
        # The reducer owns the hook from C++, where the collector could not see a cycle.
        self.ddp = weakref.proxy(ddp)
        reduced = torch_internals.reduced_parameters(ddp)
        named = dict(ddp.module.named_parameters())
        slots = [Slot(name, p) for name, p in named.items() if p in reduced and p.numel()]
        managed = reduced | {named[name] for name in ddp.parameters_to_ignore & named.keys()}
        frozen = {name: p for name, p in named.items() if p not in managed}
        super().__init__(slots, frozen, ddp.process_group, ddp.device)

    def check_step(self) -> None:
        limits.refuse_shrinking_join(self.ddp)

    def buffer_bytes(self) -> int:
        # DDP broadcasts in the forward pass that follows each synchronised one.
        broadcasts = self.ddp.will_sync_module_buffers()
        return sum(buffer.nbytes for buffer in self.ddp.modules_buffers) if broadcasts else 0
