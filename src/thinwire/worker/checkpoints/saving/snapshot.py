"""One rank's state at one step. Taking it needs neither the disk nor the other ranks."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from thinwire.basics import tensor_files, trees
from thinwire.data.digest import digest
from thinwire.worker.checkpoints.manifest import SHARED, describe_file, rank_file


class Snapshot:
    def __init__(self, states: Mapping[str, Any], *, is_finite: bool, copies: bool) -> None:
        """Without `copies`, it shares memory with the objects, and lasts only until they change."""
        tensors: dict[str, Tensor] = {}
        self._tree = {name: trees.flatten(state, name, tensors) for name, state in states.items()}
        self.tensors = {k: each.to("cpu", copy=copies).contiguous() for k, each in tensors.items()}
        self.is_finite = is_finite

    def digests(self) -> dict[str, str]:
        return {name: digest(tensor) for name, tensor in self.tensors.items()}

    def write(
        self, folder: Path, rank: int, shared: Collection[str], *, writes_shared: bool
    ) -> dict[str, Any]:
        """Leave the `shared` tensors out of this rank's file. Describe the files written."""
        common = {name: self.tensors[name] for name in shared}
        own = {name: tensor for name, tensor in self.tensors.items() if name not in common}
        tree = {tensor_files.TREE: tensor_files.tree_as_tensor(self._tree)}
        contents = {rank_file(rank): own | tree} | ({SHARED: common} if writes_shared else {})
        for name, content in contents.items():
            tensor_files.write_tensors(folder / name, content)
        return {name: describe_file(folder / name) for name in contents}
