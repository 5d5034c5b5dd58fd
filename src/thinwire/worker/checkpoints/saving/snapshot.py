"""One rank's state at one step. Taking it needs neither the disk nor the other ranks."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from thinwire.basics import trees
from thinwire.data.digest import digest


class Snapshot:
    def __init__(self, states: Mapping[str, Any], *, is_finite: bool, copies: bool) -> None:
        """Without `copies`, it shares memory with the objects, and lasts only until they change."""
        tensors: dict[str, Tensor] = {}
        self.tree = {name: trees.flatten(state, name, tensors) for name, state in states.items()}
        self.tensors = {k: each.to("cpu", copy=copies).contiguous() for k, each in tensors.items()}
        self.is_finite = is_finite

    def digests(self) -> dict[str, str]:
        return {name: digest(tensor) for name, tensor in self.tensors.items()}
