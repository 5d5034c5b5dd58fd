"""Read the states out of a checkpoint's files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor

from thinwire.basics import tensor_files, trees
from thinwire.errors import ThinwireError
from thinwire.worker.checkpoints.choosing import Candidate
from thinwire.worker.checkpoints.manifest import SHARED, rank_file


class Contents:
    def __init__(self, folder: Path, chosen: Candidate, rank: int, ranks: int) -> None:
        self._folder = folder
        self.step, self.ranks = chosen.manifest.step, chosen.manifest.ranks
        self._present = [each for each in range(self.ranks) if each not in chosen.lost]
        self.is_exact = self.ranks == ranks and not chosen.lost
        """Whether every rank gets its own state back."""
        self.has_own = rank in self._present
        self._nearest = rank if self.has_own else self._present[0]

    def state(self, name: str) -> Any:
        """This rank's, or for a new rank another's."""
        return self._state(name, self._nearest)

    def of_every_rank(self, name: str) -> Iterator[Any]:
        return (self._state(name, rank) for rank in self._present)

    def _state(self, name: str, rank: int) -> Any:
        with self._opened(SHARED) as shared, self._opened(rank_file(rank)) as own:
            private = set(own.keys())

            def tensor(key: str) -> Tensor:
                # A copy, or the file would stay mapped after it has been deleted.
                return (own if key in private else shared).get_tensor(key).clone()

            return trees.rebuild(
                tensor_files.tree_from_tensor(own.get_tensor(tensor_files.TREE))[name], tensor
            )

    @contextmanager
    def _opened(self, name: str) -> Iterator[Any]:
        try:
            with safetensors.safe_open(self._folder / name, "pt") as file:
                yield file
        except (safetensors.SafetensorError, LookupError, TypeError, ValueError) as error:
            raise ThinwireError(f"cannot read {self._folder / name}: {error!r}") from None
