"""Read the states out of a checkpoint's files."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor

from thinwire.basics import tensor_files, trees
from thinwire.comm import membership
from thinwire.errors import ThinwireError
from thinwire.worker.checkpoints.manifest import SHARED, rank_file
from thinwire.worker.checkpoints.restoring.choosing import Candidate


class Contents:
    """It maps its files at once, so they may be renamed or deleted while it lives."""

    def __init__(self, folder: Path, chosen: Candidate) -> None:
        self._folder, (rank, ranks) = folder, membership.current().place
        self.step, self.ranks = chosen.manifest.step, chosen.manifest.ranks
        self._present = [each for each in range(self.ranks) if each not in chosen.lost]
        self.is_exact = self.ranks == ranks and not chosen.lost
        """Whether every rank gets its own state back."""
        self.has_own = rank in self._present
        self._nearest = rank if self.has_own else self._present[0]
        readable = [rank] if self.is_exact else self._present
        self._files: dict[str, Any] = {}
        for name in (SHARED, *map(rank_file, readable)):
            with self._reading(name):
                self._files[name] = safetensors.safe_open(folder / name, "pt")

    def has(self, name: str) -> bool:
        return name in self._nearest_tree

    def state(self, name: str) -> Any:
        """This rank's, or for a new rank another's."""
        return self._state(name, self._nearest)

    def of_every_rank(self, name: str) -> Iterator[Any]:
        return (self._state(name, rank) for rank in self._present)

    def _state(self, name: str, rank: int) -> Any:
        shared, own = self._files[SHARED], self._files[rank_file(rank)]
        private = set(own.keys())

        def tensor(key: str) -> Tensor:
            # A copy, or the file would stay mapped after it has been deleted.
            return (own if key in private else shared).get_tensor(key).clone()

        tree = self._nearest_tree if rank == self._nearest else self._tree(rank)
        with self._reading(rank_file(rank)):
            return trees.rebuild(tree[name], tensor)

    @functools.cached_property
    def _nearest_tree(self) -> Any:
        return self._tree(self._nearest)

    def _tree(self, rank: int) -> Any:
        with self._reading(name := rank_file(rank)):
            return tensor_files.tree_from_tensor(self._files[name].get_tensor(tensor_files.TREE))

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except (safetensors.SafetensorError, LookupError, TypeError, ValueError) as error:
            raise ThinwireError(f"cannot read {self._folder / name}: {error!r}") from None
