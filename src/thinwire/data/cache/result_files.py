"""One result of `cached_map`, as a file."""

import hashlib
from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor

from thinwire.basics import files, trees
from thinwire.basics.tensor_files import TREE, tree_as_tensor, tree_from_tensor, write_tensors
from thinwire.basics.tensors import bytes_of

FORMAT = 2


class Unreadable(Exception):
    pass


def write_result(path: Path, result: Any) -> None:
    tensors: dict[str, Tensor] = {}
    tree = trees.flatten(result, "result", tensors)
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    tensors[TREE] = tree_as_tensor(tree)
    path.parent.mkdir(exist_ok=True)
    with files.replacing(path) as partial:
        write_tensors(partial, tensors, {"format": str(FORMAT), "sha256": _checksum(tensors)})


def read_result(path: Path, format_: int = FORMAT) -> Any:
    try:
        with safetensors.safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            if file.metadata() != {"format": str(format_), "sha256": _checksum(tensors)}:
                raise Unreadable("it fails its checksum")
        return trees.rebuild(tree_from_tensor(tensors[TREE]), tensors.__getitem__)
    except (OSError, safetensors.SafetensorError, LookupError, TypeError, ValueError) as error:
        raise Unreadable(str(error)) from None


def checksum_of(path: Path) -> str | None:
    """The checksum in its header, which equal results share. None if there is no such header."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata: dict[str, str] = file.metadata() or {}
    except (OSError, safetensors.SafetensorError):
        return None
    return metadata.get("sha256")


def _checksum(tensors: dict[str, Tensor]) -> str:
    total = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        total.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        total.update(bytes_of(tensor))
    return total.hexdigest()
