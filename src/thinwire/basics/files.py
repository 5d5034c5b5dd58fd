"""Files that are whole or absent, even after a kill, a power cut or a full disk."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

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


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a temporary name to write to, which then takes the place of `path` in one move."""
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some file systems cannot do this for folders.
            raise
    finally:
        os.close(descriptor)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
