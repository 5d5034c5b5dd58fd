"""Nested state as named tensors, or as bytes. Unlike a pickle, reading either can run no code."""

from collections.abc import Callable
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from thinwire.basics.tensor_files import TREE, tree_as_tensor, tree_from_tensor
from thinwire.basics.trees import flatten, rebuild


def as_tensors(value: Any, name: str) -> dict[str, Tensor]:
    """`name` is what an error calls the value."""
    tensors: dict[str, Tensor] = {}
    tree = flatten(value, name, tensors)
    return tensors | {TREE: tree_as_tensor(tree)}


def from_tensors(tensor: Callable[[str], Tensor]) -> Any:
    return rebuild(tree_from_tensor(tensor(TREE)), tensor)


def pack(value: Any, name: str) -> bytes:
    # Safetensors refuses views and tied tensors.
    copies = {
        key: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for key, tensor in as_tensors(value, name).items()
    }
    return safetensors.torch.save(copies)


def unpack(data: bytes) -> Any:
    return from_tensors(safetensors.torch.load(data).__getitem__)


def tensor_of(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
