"""Cheap summaries of weights, which show a change that autograd's version counters do not.

Each takes a few launches on a GPU, however many tensors there are.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from thinwire.sync.slots import Slot
from thinwire.sync.torch_internals import norms

_SAMPLE_SIZE = 64


@torch.no_grad()
def sample(slots: Sequence[Slot]) -> Tensor:
    """A row for each: the same few entries every time, spread from its first to its last."""
    rows = []
    for weights in (slot.flat_weights() for slot in slots):
        stride = (len(weights) - 1) // (_SAMPLE_SIZE - 1)
        rows.append(weights.as_strided((_SAMPLE_SIZE,), (stride,)))
    return torch.stack(rows).float()


@torch.no_grad()
def fingerprint(slots: Sequence[Slot]) -> Tensor:
    """A row of bits for each. Its norm shows a change anywhere, and its sample a rearrangement."""
    lengths = norms([slot.flat_weights() for slot in slots], 2)
    return torch.cat([lengths[:, None], sample(slots)], dim=1).view(torch.int32)


def differs(fingerprints: Tensor, slots: Sequence[Slot]) -> Tensor:
    """For each, whether it has changed since they were taken."""
    return (fingerprint(slots) != fingerprints).any(dim=1)
