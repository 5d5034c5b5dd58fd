"""Nested state as bytes for other ranks. Unlike a pickle, reading them can run no code."""

from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from thinwire.basics.tensor_files import TREE, tree_as_tensor, tree_from_tensor
from thinwire.basics.trees import flatten, rebuild


def pack(value: Any, name: str) -> bytes:
    """`name` is what an error calls the value."""
    tensors: dict[str, Tensor] = {}
    tree = flatten(value, name, tensors)
    # Safetensors refuses views and tied tensors.
    copies = {
        key: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for key, tensor in tensors.items()
    }
    return safetensors.torch.save(copies | {TREE: tree_as_tensor(tree)})


def unpack(data: bytes) -> Any:
    tensors = safetensors.torch.load(data)
    return rebuild(tree_from_tensor(tensors[TREE]), tensors.__getitem__)
