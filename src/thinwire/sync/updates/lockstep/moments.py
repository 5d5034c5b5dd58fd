"""Adam's second moment as a mean for each row and column (Shazeer and Stern, 2018).

A rank that divided by its own would make unlike data look alike, and bend the mean over ranks. So
ranks share them now and then. In between, each assumes that the others' have grown as its own has.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from thinwire.comm.channel import Channel
from thinwire.comm.pipeline import Stages, Until
from thinwire.sync.params import Key, ParamState
from thinwire.sync.torch_internals import for_each
from thinwire.sync.updates.lockstep.measures import matrix_shape, statistics_size

State = dict[str, Tensor]

_SQUARES = (Key.SQUARES, Key.SQUARES_AT_SHARING, Key.SHARED_SQUARES)
_AGREEMENT_DECAY = 0.99
_TINY = torch.finfo(torch.float32).tiny


def keep_for(param: ParamState) -> None:
    for key in _SQUARES:
        param.state[key] = param.tensor.new_zeros(statistics_size(param), dtype=torch.float32)
    param.state[Key.AGREEMENT] = param.tensor.new_zeros(2, dtype=torch.float32)


def set_entrywise(param: ParamState, squares: Tensor) -> None:
    """From an optimizer's mean squares, which are of the ranks' mean gradient."""
    matrix = param.flatten(squares).view(matrix_shape(param))
    means = torch.cat([_mean(matrix, 0), _mean(matrix, 1)])
    for key in _SQUARES:
        param.state[key].copy_(means / _agreement(param.state[Key.AGREEMENT]))


def entrywise(param: ParamState, state: State) -> Tensor:
    """The way back, which is the same on every rank."""
    columns, rows = state[Key.SHARED_SQUARES].split(matrix_shape(param)[::-1])
    rows = rows * _agreement(state[Key.AGREEMENT])
    return param.shaped(torch.outer(rows, columns / (_mean(columns, 0) + _TINY)).flatten())


def _mean(values: Tensor, dim: int) -> Tensor:
    """Unlike processors sum in their own orders, which must not show in shared state."""
    return values.mean(dim, dtype=torch.float64).float()


def _agreement(sums: Tensor) -> Tensor:
    """The mean gradient's square over a rank's: 1 if ranks agree, and 1/N if it is all noise."""
    return torch.where(sums[..., 0] > 0, sums[..., 0] / sums[..., 1], 1)


class Moments:
    """Those of some parameters, end to end, so that the work takes a few launches for all."""

    def __init__(self, params: Sequence[ParamState], device: torch.device) -> None:
        self._params = params
        self.sizes = [statistics_size(param) for param in params]
        shapes = torch.tensor([matrix_shape(param) for param in params], device="cpu")
        lengths = shapes.flip(1).flatten()
        sides = torch.repeat_interleave(lengths)
        self._lengths, self._sides = lengths.to(device), sides.to(device)
        self._summed = shapes.flatten()[sides].float().to(device)

    def updated(self, sums: Tensor, gains: Tensor, newest: Tensor) -> Tensor:
        """This rank's running means, were gradients of these `Measures.squares` to join them."""
        squares = sums / self._summed * self._spread(gains.square())
        return self._joined(Key.SQUARES).lerp_(squares, self._spread(newest))

    def store(self, own: Tensor) -> None:
        self._store(Key.SQUARES, own)

    def note_agreement(self, samples: Tensor) -> None:
        """One for each parameter, or NaN where there is nothing to go by."""
        sums, is_known = self._joined(Key.AGREEMENT).view(-1, 2), samples > 0
        newer = sums * _AGREEMENT_DECAY + torch.stack([samples, is_known.float()], dim=1)
        states = [param.state[Key.AGREEMENT] for param in self._params]
        for_each("copy_", states, torch.where(is_known[:, None], newer, sums).unbind())

    def share(self, own: Tensor, channel: Channel) -> Stages:
        rounded = own.bfloat16()
        self._store(Key.SQUARES_AT_SHARING, rounded.float())
        yield from channel.average(rounded, Until.NEXT_BUCKET)
        self._store(Key.SHARED_SQUARES, rounded.float())

    def deviations(self, own: Tensor, scales: Tensor, ranks: int) -> Sequence[Tensor]:
        """For each parameter, as `Normalised` takes them."""
        earlier = self._joined(Key.SQUARES_AT_SHARING)
        others = (self._joined(Key.SHARED_SQUARES) * ranks - earlier).clamp_(min=0)
        growth = self._means(own) / self._means(earlier)
        # Where this rank had no gradient then, it takes the others to be like itself.
        likeness = torch.where(growth < math.inf, 1.0, float(ranks))
        squares = others.mul_(self._along_sides(growth.nan_to_num_(1, 1)))
        squares = squares.addcmul_(own, self._along_sides(likeness)).div_(ranks)
        # The columns give the shape, and the rows the size too.
        sizes = _agreement(self._joined(Key.AGREEMENT).view(-1, 2)) * scales
        factors = torch.stack([1 / (self._means(squares)[::2] + _TINY), sizes], dim=1)
        return squares.mul_(self._along_sides(factors)).sqrt_().split(self.sizes)

    def _means(self, squares: Tensor) -> Tensor:
        return torch.segment_reduce(squares, "mean", lengths=self._lengths, unsafe=True)

    def _spread(self, values: Tensor) -> Tensor:
        return self._along_sides(torch.stack([values, values], dim=1))

    def _along_sides(self, values: Tensor) -> Tensor:
        return values.view(-1).index_select(0, self._sides)

    def _joined(self, key: Key) -> Tensor:
        return torch.cat([param.state[key] for param in self._params])

    def _store(self, key: Key, joined: Tensor) -> None:
        for_each("copy_", [param.state[key] for param in self._params], joined.split(self.sizes))
