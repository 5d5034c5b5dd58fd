"""Kernels in plain PyTorch: the path for any device, and the oracle for the fused ones."""

import torch

from thinwire.kernels.interface import at_once
from thinwire.kernels.reference.codes import (
    add_from_table,
    add_levels,
    add_tiers,
    block_norms,
    round_to_decades,
    round_to_levels,
    round_to_powers,
    sort_into_bins,
    take_tiers,
)
from thinwire.kernels.reference.fused import (
    absorb,
    accumulate,
    decode_blocks,
    decode_halves,
    decode_sparse,
    encode_blocks,
    encode_halves,
    encode_sparse,
)
from thinwire.kernels.reference.marks import (
    add_by_mark,
    add_marked,
    add_random,
    list_marks,
    mark,
    mark_listed,
    random_positions,
    survey,
    take_marked,
    take_random,
)
from thinwire.kernels.reference.picks import add_picks, encode_picks, settle_picks

NAME = "reference"
FLOATS = (torch.float32,)
together = at_once
