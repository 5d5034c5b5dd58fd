"""A batch without padding: its sentences lie end to end, so no work goes into filler."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from thinwire.recipes.translate.binary import Ids


@dataclass(frozen=True)
class Sentences:
    tokens: Tensor
    owners: Tensor
    """For each token, its sentence."""
    positions: Tensor
    lengths: Tensor
    longest: int

    @staticmethod
    def of(ids: Ids, lengths: Ids) -> "Sentences":
        owners = np.arange(len(lengths)).repeat(lengths)
        positions = np.arange(len(ids)) - (lengths.cumsum() - lengths)[owners]
        tensor, longest = torch.from_numpy, int(lengths.max())
        return Sentences(tensor(ids), tensor(owners), tensor(positions), tensor(lengths), longest)

    def to(self, device: torch.device, non_blocking: bool = False) -> "Sentences":
        tokens, owners, positions, lengths = (
            each.to(device, non_blocking=non_blocking)
            for each in (self.tokens, self.owners, self.positions, self.lengths)
        )
        return Sentences(tokens, owners, positions, lengths, self.longest)

    def windows(self, rows: Tensor, before: int, width: int) -> Tensor:
        """Each token's row beside its neighbours', from so many before it. Zeros lie beyond."""
        if width == 1:
            return rows
        shifts = torch.arange(-before, width - before, device=rows.device)
        places = self.positions[:, None] + shifts
        exists = (places >= 0) & (places < self.lengths[self.owners, None])
        neighbours = torch.arange(len(rows), device=rows.device)[:, None] + shifts
        zeros = len(rows)
        return embedding(neighbours.where(exists, zeros), pad(rows, (0, 0, 0, 1)), zeros).flatten(1)

    def spread(self, rows: Tensor) -> Tensor:
        """As sentences by positions, padded with zeros."""
        grid = rows.new_zeros(len(self.lengths) * self.longest, rows.shape[1])
        return grid.index_copy_(0, self._cells(), rows).unflatten(0, (-1, self.longest))

    def packed(self, grid: Tensor) -> Tensor:
        return grid.flatten(0, 1).index_select(0, self._cells())

    def _cells(self) -> Tensor:
        return self.owners * self.longest + self.positions
