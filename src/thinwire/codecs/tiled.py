"""Codecs that send the same number of entries from each tile of a matrix."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from thinwire.codecs.composed import Composed, split
from thinwire.codecs.sparse import share_of
from thinwire.kernels import Factor, Kernels
from thinwire.kernels.layout import aligned, ceil_div

_SIDE = 64
_ROUNDING = 2**-40
"""Of a tile's largest coefficient: far more than float64 is off by, and so as good as zero."""

_CODE_BITS = 14
"""A place in a tile, and a bin. Four codes fill seven bytes."""


class _Tiles:
    """The fewest tiles of one size that cover a matrix. Those at its edges are padded."""

    def __init__(self, numel: int, rows: int, vector_width: int) -> None:
        self._rows, self._columns = rows, numel // rows
        self._down = ceil_div(rows, _SIDE)
        self._across = ceil_div(self._columns, _SIDE if rows > 1 else vector_width)
        self.height, self.width = ceil_div(rows, self._down), ceil_div(self._columns, self._across)
        self.count, self.area = self._down * self._across, self.height * self.width

    def cut(self, flat: Tensor) -> Tensor:
        right = self._across * self.width - self._columns
        below = self._down * self.height - self._rows
        padded = pad(flat.view(self._rows, -1), (0, right, 0, below))
        grid = padded.view(self._down, self.height, self._across, self.width).transpose(1, 2)
        return grid.reshape(self.count, self.height, self.width)

    def add_to(self, flat: Tensor, tiles: Tensor) -> None:
        grid = tiles.view(self._down, self._across, self.height, self.width).transpose(1, 2)
        matrix = grid.reshape(self._down * self.height, -1)
        flat.view(self._rows, -1).add_(matrix[: self._rows, : self._columns])


@dataclass(frozen=True, kw_only=True)
class TileLargest(Composed):
    """The largest of each tile, in four equal bins that span six deviations, as the bins' means."""

    density: float

    def message_size(self, numel: int) -> int:
        tiles, kept = self._layout(numel)
        return 16 + aligned(7 * ceil_div(tiles.count * kept, 4))

    def write(self, kernels: Kernels, values: Tensor, message: Tensor) -> None:
        tiles, kept = self._layout(len(values))
        means, packed = split(message, 4)
        cut = tiles.cut(values).flatten(1)
        places = cut.abs().topk(kept, sorted=False).indices
        chosen = cut.gather(1, places).flatten().double()
        edges = chosen.mean() + 1.5 * chosen.std(correction=0) * _steps(-1, 2, chosen)
        bins = (chosen[:, None] >= edges).sum(dim=1)
        members = bins == _steps(0, 4, bins)[:, None]
        means.copy_((members * chosen).sum(dim=1) / members.sum(dim=1).clamp(min=1))
        codes = pad(places.flatten() << 2 | bins, (0, -len(bins) % 4)).view(-1, 4)
        words = (codes << _CODE_BITS * _steps(0, 4, codes)).sum(dim=1, keepdim=True)
        packed[: 7 * len(words)] = words.view(torch.uint8)[:, :7].flatten()

    def add(self, kernels: Kernels, message: Tensor, out: Tensor, weight: Factor) -> None:
        tiles, kept = self._layout(len(out))
        means, packed = split(message, 4)
        count = tiles.count * kept
        words = pad(packed[: 7 * ceil_div(count, 4)].view(-1, 7), (0, 1)).view(torch.int64)
        codes = (words >> _CODE_BITS * _steps(0, 4, words)) & ((1 << _CODE_BITS) - 1)
        codes = codes.flatten()[:count].view(-1, kept)
        sent = out.new_zeros(tiles.count, tiles.area)
        tiles.add_to(out, sent.scatter_(1, codes >> 2, (means * weight)[codes & 3]))

    def _layout(self, numel: int) -> tuple[_Tiles, int]:
        tiles = _Tiles(numel, self.codec_call.rows, _SIDE**2)
        return tiles, share_of(tiles.area, self.density)


@dataclass(frozen=True, kw_only=True)
class TileCosines(Composed):
    """The largest coefficients of each tile's cosine transform.

    Ranks' payloads combine to each coefficient's mean over the ranks that sent it.
    """

    count: int

    def message_size(self, numel: int) -> int:
        tiles, kept = self._layout(numel)
        return 4 * tiles.count * kept

    def write(self, kernels: Kernels, values: Tensor, message: Tensor) -> None:
        tiles, kept = self._layout(len(values))
        down, across = _cosines(tiles.height, values.device), _cosines(tiles.width, values.device)
        spectra = (down @ tiles.cut(values) @ across.T).flatten(1)
        largest = spectra.abs().topk(kept, sorted=False).indices
        places, coefficients = _fields(message, tiles)
        places.copy_(largest)
        coefficients.copy_(spectra.gather(1, largest))

    def add(self, kernels: Kernels, message: Tensor, out: Tensor, weight: Factor) -> None:
        tiles, _ = self._layout(len(out))
        tiles.add_to(out, _inverse(_mean_spectra(message[None], tiles) * weight))

    def combine(self, kernels: Kernels, messages: Tensor, out: Tensor, weight: Factor) -> None:
        tiles, _ = self._layout(len(out))
        # Processors multiply matrices in different orders, and ranks must get the same signs.
        spectra = _mean_spectra(messages, tiles).double()
        values, noise = _inverse(spectra), _ROUNDING * spectra.abs().amax(dim=(1, 2), keepdim=True)
        values.masked_fill_(values.abs() < noise, 0)
        tiles.add_to(out.zero_(), values.float().mul_(weight * len(messages)))

    def _layout(self, numel: int) -> tuple[_Tiles, int]:
        tiles = _Tiles(numel, self.codec_call.rows, _SIDE)
        return tiles, min(self.count, tiles.area)


def _mean_spectra(messages: Tensor, tiles: _Tiles) -> Tensor:
    sums, senders = messages.new_zeros(2, tiles.count, tiles.area, dtype=torch.float32)
    for message in messages:
        places, coefficients = _fields(message, tiles)
        sums.scatter_add_(1, places.long(), coefficients.float())
        senders.scatter_add_(1, places.long(), (coefficients != 0).float())
    return sums.div_(senders.clamp_(min=1)).view(-1, tiles.height, tiles.width)


def _inverse(spectra: Tensor) -> Tensor:
    down, across = (_cosines(side, spectra.device, spectra.dtype) for side in spectra.shape[1:])
    return down.T @ spectra @ across


def _fields(message: Tensor, tiles: _Tiles) -> tuple[Tensor, Tensor]:
    places, coefficients = message.view(2, tiles.count, -1)
    return places.view(torch.int16), coefficients.view(torch.bfloat16)


def _steps(start: int, stop: int, like: Tensor) -> Tensor:
    return torch.arange(start, stop, device=like.device)


@functools.cache
def _cosines(side: int, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """The orthonormal DCT-II, with a frequency in each row."""
    steps = torch.arange(side, dtype=torch.float64, device="cpu")
    waves = torch.cos(math.pi / side * steps[:, None] * (steps + 0.5))
    return (waves / waves.norm(dim=1, keepdim=True)).to(device, dtype)
