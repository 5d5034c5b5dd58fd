"""GPU kernels in Triton. The small kernels of the published baselines stay in plain PyTorch."""

from thinwire.kernels.gpu.fused import (
    absorb,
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
from thinwire.kernels.gpu.launching import IS_INTERPRETED, together
from thinwire.kernels.gpu.table import FLOATS
from thinwire.kernels.reference import (
    accumulate,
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

NAME = "triton"
