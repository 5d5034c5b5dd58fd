"""Hands tensors to the loops of the small kernels."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thinwire.kernels import layout
from thinwire.kernels.cpu import codes as code_loops
from thinwire.kernels.cpu import marks as mark_loops
from thinwire.kernels.cpu import variable_width
from thinwire.kernels.interface import Factor, Survey
from thinwire.kernels.reference.bits import key_of


def _call(loop: Callable[..., Any], *arguments: Tensor | float) -> Any:
    return loop(*map(_plain, arguments))


def _plain(argument: Tensor | float) -> object:
    if isinstance(argument, Tensor) and argument.dim():
        return argument.numpy()
    return argument if isinstance(argument, int) else np.float32(float(argument))


# These loops take the kernel's own arguments.
list_marks = functools.partial(_call, mark_loops.list_marks)
mark_listed = functools.partial(_call, mark_loops.mark_listed)
add_by_mark = functools.partial(_call, mark_loops.add_by_mark)
take_marked = functools.partial(_call, mark_loops.take_marked)
add_marked = functools.partial(_call, mark_loops.add_marked)
add_from_table = functools.partial(_call, code_loops.add_from_table)
take_tiers = functools.partial(_call, variable_width.take)
add_tiers = functools.partial(_call, variable_width.add)


def survey(values: Tensor, low: Factor, high: Factor) -> Survey:
    return Survey(*torch.from_numpy(_call(mark_loops.survey, values, low, high)))


def mark(values: Tensor, low: Factor, high: Factor, marks: Tensor) -> Tensor:
    return torch.tensor(_call(mark_loops.mark, values, low, high, marks), device="cpu")


def take_random(values: Tensor, taken: Tensor, seed: int) -> None:
    _call(mark_loops.take_random, values, taken, key_of(seed), seed % len(values))


def add_random(taken: Tensor, out: Tensor, weight: Factor, seed: int) -> None:
    _call(mark_loops.add_random, taken, out, weight, key_of(seed), seed % len(out))


def block_norms(values: Tensor, block: int) -> Tensor:
    return torch.from_numpy(_call(code_loops.block_norms, values, block))


def round_to_levels(
    values: Tensor, units: Tensor, block: int, top: int, seed: int, codes: Tensor
) -> None:
    widths = layout.level_bits(top), layout.fraction_bits(top)
    _call(code_loops.round_to_levels, values, units, block, top, *widths, key_of(seed), codes)


def add_levels(codes: Tensor, units: Tensor, block: int, top: int, out: Tensor) -> None:
    _call(code_loops.add_levels, codes, units, block, top, layout.level_bits(top), out)


def round_to_powers(values: Tensor, seed: int, codes: Tensor) -> None:
    _call(code_loops.round_to_powers, values, key_of(seed), codes)


def round_to_decades(values: Tensor, factor: Factor, codes: Tensor) -> None:
    _call(code_loops.round_to_decades, values, factor, _decade_cells(), codes)


def sort_into_bins(values: Tensor, edges: Tensor, bits: int, codes: Tensor) -> Tensor:
    return torch.from_numpy(_call(code_loops.sort_into_bins, values, edges, bits, codes)).float()


@functools.cache
def _decade_cells() -> Tensor:
    """For each bfloat16 up to 1: its code in the high half, and below, the way to the next edge.

    No two edges share a bfloat16, so one look-up replaces a search.
    """
    edges = layout.decade_edges(torch.device("cpu")).view(torch.int32)
    starts = torch.arange((127 << 7) + 1, dtype=torch.int32, device="cpu") << 16
    codes = torch.bucketize(starts, edges, right=True, out_int32=True)
    ahead = torch.cat([edges, edges.new_tensor([2**31 - 1])])[codes] - starts
    return (codes << 16) + (0x10000 - ahead).clamp(min=0)
