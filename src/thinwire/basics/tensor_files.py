"""Tensors and their JSON tree, as a safetensors file."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from thinwire.basics.files import flush

TREE = "tree.json"
"""The name of the tensor whose bytes are the JSON. A header could hold only 100 MB of it."""


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None
) -> None:
    own, seen = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        # Safetensors refuses tied tensors, and some views.
        storage = tensor.untyped_storage()
        is_alone = storage.data_ptr() not in seen and storage.nbytes() == tensor.nbytes
        own[name] = tensor if is_alone else tensor.clone()
        seen.add(storage.data_ptr())
    path.touch()
    permissions = path.stat().st_mode
    try:
        safetensors.torch.save_file(own, path, metadata)
    except safetensors.SafetensorError as error:
        number = re.search(r"os error (\d+)|code: (\d+)", str(error))
        code = int(number[1] or number[2]) if number else 0
        raise OSError(code, os.strerror(code) if code else str(error)) from None
    with suppress(OSError):
        path.chmod(permissions)  # Safetensors may leave a file that only its owner can read.
    flush(path)


def tree_as_tensor(tree: Any) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(tree).encode()), dtype=torch.uint8)


def tree_from_tensor(tensor: Tensor) -> Any:
    return json.loads(tensor.numpy().tobytes())
