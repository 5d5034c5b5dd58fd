"""A tensor as plain bytes, and back."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def packed(tensor: Tensor) -> Tensor:
    """On the CPU and without gaps or overlaps, but in the same order, such as channels last."""
    tensor = tensor.detach().resolve_conj().resolve_neg().cpu()
    return tensor if tensor.is_contiguous() else tensor.clone()


def bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a `packed` tensor."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def from_bytes(
    memory: memoryview | bytearray, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]
) -> Tensor:
    if not math.prod(shape):
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)
