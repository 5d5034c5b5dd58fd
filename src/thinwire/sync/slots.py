"""Gradients and state by parameter, because DDP regroups its buckets after the first step."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from thinwire.codecs import Occasion

SHARED, LOCAL = "shared", "local"
"""Keys of state where ranks train apart: the weights that they share, and this rank's own."""

RELAY = "relay@"
"""Before an offset: the key of what a slice's owner has yet to pass on."""

_BATCH_ENTRIES = 2**23


class Slot:
    """One parameter, with the float32 state that a method keeps for it."""

    def __init__(self, name: str, param: Tensor) -> None:
        self.name = name
        self.param = param
        self.numel = param.numel()
        self.is_vector = param.dim() < 2
        self.strides = _strides_in_bucket(param)
        self.state: dict[str, Tensor] = {}
        self.absent = False
        """Whether this rank has no gradient for it in the current step, as after joining."""
        self.idle = False
        """Whether it is absent, and the step's result may also be thrown away."""
        self.carried: Tensor | None = None
        """An earlier result that was still in `.grad` when the current step began."""
        self.set_aside: Tensor | None = None
        """This rank's own weights, while the parameter shows the shared ones."""

    @staticmethod
    def like(name: str, grad: Tensor) -> "Slot":
        """For contiguous gradients that have no parameter."""
        return Slot(name, grad.new_empty(()).expand(grad.shape))

    @property
    def trained(self) -> Tensor:
        """The parameter as an optimizer knows it."""
        return self.param

    def flat_weights(self) -> Tensor:
        """To be read only, and never empty."""
        return self.flatten(self.param)

    def local_grad(self) -> Tensor | None:
        return self.param.grad

    def occasion(self, step: int = 0, rank: int = 0) -> Occasion:
        return Occasion(self.name, step, rank, self.param.shape, self.strides, self.absent)

    def keep(self, key: str) -> None:
        """Add zeroed state with the parameter's shape, and its gradient's order in memory."""
        if key in self.state:
            return
        zeros = torch.zeros(self.numel, dtype=torch.float32, device=self.param.device)
        self.state[key] = self.shaped(zeros)

    def saved(self) -> dict[str, Tensor]:
        """The state, and where ranks train apart, this rank's own weights."""
        if SHARED not in self.state:
            return self.state
        return self.state | {LOCAL: self.param.data if self.set_aside is None else self.set_aside}

    def flat(self, key: str) -> Tensor:
        return self.state[key].as_strided((self.numel,), (1,))

    def flatten(self, tensor: Tensor) -> Tensor:
        """Of the parameter's shape, into the bucket's order. It is a view where that can be."""
        if tensor.stride() != self.strides:
            tensor = tensor.new_empty_strided(tensor.shape, self.strides).copy_(tensor)
        return tensor.detach().as_strided((self.numel,), (1,))

    def shaped(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.param.shape, self.strides)

    def flat_grad(self) -> Tensor | None:
        """`param.grad` in the bucket's order, to be read only."""
        return None if self.param.grad is None else self.flatten(self.param.grad)

    @contextmanager
    def residual(self, key: str = "residual") -> Iterator[Tensor]:
        """The residual to feed this step's gradient into.

        DDP throws away the result for a parameter that no rank used. An idle parameter therefore
        starts from zeros, and its backlog waits for a step that is sure to be applied.
        """
        if not self.idle:
            yield self.flat(key)
            return
        fresh = torch.zeros_like(self.flat(key))
        yield fresh
        self.flat(key).add_(fresh)


@dataclass(frozen=True)
class Bucket:
    buffer: Tensor
    grads: dict[Slot, Tensor]
    """Flat views of the buffer. Empty parameters are left out, as are those of other methods."""

    @contextmanager
    def joined(self) -> Iterator[Tensor]:
        """The gradients as one tensor, to be changed in place."""
        sizes = [slot.numel for slot in self.grads]
        if sum(sizes) == self.buffer.numel():
            yield self.buffer
            return
        flat = torch.cat(list(self.grads.values()))
        yield flat
        for grad, part in zip(self.grads.values(), flat.split(sizes), strict=True):
            grad.copy_(part)

    @staticmethod
    def of(bucket: dist.GradBucket, slots: Mapping[Tensor, Slot]) -> "Bucket":
        # `bucket.gradients()` has the wrong strides for channels_last.
        members = [slots[param] for param in bucket.parameters() if param.numel()]
        buffer = bucket.buffer()
        views = buffer.split([slot.numel for slot in members]) if members else ()
        return Bucket(buffer, dict(zip(members, views, strict=True)))


def in_batches(slots: Iterable[Slot]) -> Iterator[list[Slot]]:
    """Of about a bucket's size, for work whose copies should not all exist at once."""
    batch, entries = [], 0
    for slot in slots:
        batch.append(slot)
        if (entries := entries + slot.numel) >= _BATCH_ENTRIES:
            yield batch
            batch, entries = [], 0
    if batch:
        yield batch


@contextmanager
def plain_arithmetic(device: torch.device) -> Iterator[None]:
    """For exchanges, which run within the script's autograd and autocast."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


@contextmanager
def as_float32(grad: Tensor) -> Iterator[Tensor]:
    """Where to decode for this gradient: itself, or zeros that are copied to it afterwards."""
    out = grad if grad.dtype == torch.float32 else torch.zeros_like(grad, dtype=torch.float32)
    yield out
    if out is not grad:
        grad.copy_(out)


def _strides_in_bucket(param: Tensor) -> tuple[int, ...]:
    """DDP copies a parameter's own layout unless that has gaps or overlaps."""
    if torch.empty_like(param, device="meta").stride() == param.stride():
        return param.stride()
    return torch.empty(param.shape, device="meta").stride()
