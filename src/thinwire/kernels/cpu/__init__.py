"""CPU kernels in Numba."""

import torch

from thinwire.kernels.cpu.fused import (
    absorb,
    accumulate,
    add_picks,
    decode_blocks,
    decode_halves,
    decode_sparse,
    encode_blocks,
    encode_halves,
    encode_picks,
    encode_sparse,
    settle_picks,
)
from thinwire.kernels.cpu.parts import (
    add_by_mark,
    add_from_table,
    add_levels,
    add_marked,
    add_random,
    add_tiers,
    block_norms,
    list_marks,
    mark,
    mark_listed,
    round_to_decades,
    round_to_levels,
    round_to_powers,
    sort_into_bins,
    survey,
    take_marked,
    take_random,
    take_tiers,
)
from thinwire.kernels.interface import at_once

NAME = "numba"
FLOATS = (torch.float32,)
together = at_once
