"""One reading of some gradients: their squares by column and by row, and a sketch of each."""

import functools
import itertools
import math
import zlib
from typing import NamedTuple

import torch
from torch import Tensor

from thinwire.kernels import Kernels, layout
from thinwire.sync.params import ParamState, Tensors


class Measures(NamedTuple):
    squares: Tensor
    """For each parameter in turn, the sums for its columns and then for its rows."""
    sketches: Tensor
    """A row for each. It is linear in the gradient, and about as long."""


def matrix_shape(param: ParamState) -> tuple[int, int]:
    """The rows and columns, in the order of its memory, that take the fewest statistics."""
    return _squarest(tuple(param.tensor.shape), param.strides)


def statistics_size(param: ParamState) -> int:
    return sum(matrix_shape(param))


def seed_for(param: ParamState, step: int) -> int:
    return zlib.crc32(f"{param.name}/{step}".encode())


def readable(grad: Tensor, kernels: Kernels) -> Tensor:
    return grad if grad.dtype in kernels.FLOATS else grad.float()


def measure(grads: Tensors, step: int, kernels: Kernels) -> Measures:
    sizes, like = [statistics_size(param) for param in grads], next(iter(grads.values()))
    squares = like.new_empty(sum(sizes), dtype=torch.float32)
    sketches = like.new_empty(len(grads), layout.SKETCH, dtype=torch.float32)
    with kernels.together():
        for (param, grad), *outs in zip(grads.items(), squares.split(sizes), sketches, strict=True):
            columns = matrix_shape(param)[1]
            kernels.measure(readable(grad, kernels), columns, seed_for(param, step), *outs)
    return Measures(squares, sketches)


@functools.cache
def _squarest(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, int]:
    sizes = [size for _, size in sorted(zip(strides, shape, strict=True), reverse=True)]
    numel, rows = math.prod(sizes), itertools.accumulate(sizes, int.__mul__, initial=1)
    return min(((count, numel // count) for count in rows), key=sum)
