"""A set of positions on the wire: its size, then a list or a bitmap, whichever is shorter."""

import torch
from torch import Tensor

from thinwire.codecs.composed import split
from thinwire.kernels import Factor, Kernels, layout


def max_size(numel: int) -> int:
    return 4 + layout.packed_size(numel, 1)


def write(
    kernels: Kernels, values: Tensor, low: Factor, high: Factor, message: Tensor
) -> tuple[Tensor, int, Tensor]:
    """Choose the entries below `low` or from `high` up. Return what `read` will."""
    stated, body = split(message, 1, torch.int32)
    marks = body[: layout.packed_size(len(values), 1)]
    count = int(stated.copy_(kernels.mark(values, low, high, marks)))
    if (end := _list_size(len(values), count)) >= len(marks):
        return marks, count, body[len(marks) :]
    marks = marks.clone()
    kernels.list_marks(marks, *_list_fields(body[:end].zero_(), len(values), count))
    return marks, count, body[end:]


def read(kernels: Kernels, message: Tensor, numel: int) -> tuple[Tensor, int, Tensor]:
    """The positions as marks, their number, and the bytes that follow them."""
    stated, body = split(message, 1, torch.int32)
    count, bitmap_size = int(stated), layout.packed_size(numel, 1)
    if (end := _list_size(numel, count)) >= bitmap_size:
        return body[:bitmap_size], count, body[bitmap_size:]
    marks = body.new_zeros(bitmap_size)
    kernels.mark_listed(*_list_fields(body, numel, count), marks)
    return marks, count, body[end:]


def _list_size(numel: int, count: int) -> int:
    return layout.aligned(4 * layout.segments(numel) + 2 * count)


def _list_fields(body: Tensor, numel: int, count: int) -> tuple[Tensor, Tensor]:
    ends, rest = split(body, layout.segments(numel), torch.int32)
    return ends, split(rest, count, torch.int16)[0]
