"""Single out entries, by their size or by chance."""

import torch
from torch import Tensor

from thinwire.kernels.interface import Factor, Survey
from thinwire.kernels.reference.bits import pack, random_bits, unpack
from thinwire.kernels.reference.fused import read_positions, write_positions


def survey(values: Tensor, low: Factor, high: Factor) -> Survey:
    wide, lows, highs = values.double(), values < low, values >= high
    return Survey(
        low_sum=(wide * lows).sum(),
        low_count=lows.sum().double(),
        high_sum=(wide * highs).sum(),
        high_count=highs.sum().double(),
        squares=wide.dot(wide),
        peak=wide.abs().max(),
    )


def mark(values: Tensor, low: Factor, high: Factor, marks: Tensor) -> Tensor:
    marked = (values < low) | (values >= high)
    pack(marked.byte(), 1, marks)
    return marked.sum()


def list_marks(marks: Tensor, ends: Tensor, offsets: Tensor) -> None:
    write_positions(unpack(marks, 1, 8 * len(marks)).nonzero().flatten(), ends, offsets)


def mark_listed(ends: Tensor, offsets: Tensor, marks: Tensor) -> None:
    positions = read_positions(ends, offsets)
    marks.index_add_(0, positions >> 3, (1 << (positions & 7)).byte())


def add_by_mark(marks: Tensor, levels: Tensor, out: Tensor) -> None:
    out += levels[unpack(marks, 1, len(out))]


def take_marked(marks: Tensor, values: Tensor, taken: Tensor) -> None:
    marked = unpack(marks, 1, len(values)).bool()
    taken.copy_(values[marked])
    values.masked_fill_(marked, 0)


def add_marked(marks: Tensor, taken: Tensor, out: Tensor, weight: Factor) -> None:
    out[unpack(marks, 1, len(out)).bool()] += taken * weight


def random_positions(numel: int, count: int, seed: int, device: torch.device) -> Tensor:
    """One position from each of `count` even runs of entries, which start from a random entry.

    So they are distinct without a shuffle, and each entry's chance is exactly count / numel.
    """
    starts = (torch.arange(count + 1, device=device) * ((numel << 24) // count)) >> 24
    lengths = starts.diff()
    offsets = (random_bits(count, seed, 24, device).float() * 2.0**-24 * lengths.float()).long()
    return (starts[:-1] + offsets.minimum(lengths - 1) - seed % numel) % numel


def take_random(values: Tensor, taken: Tensor, seed: int) -> None:
    positions = random_positions(len(values), len(taken), seed, values.device)
    taken.copy_(values[positions])
    values.index_fill_(0, positions, 0)


def add_random(taken: Tensor, out: Tensor, weight: Factor, seed: int) -> None:
    out.index_add_(0, random_positions(len(out), len(taken), seed, out.device), taken * weight)
