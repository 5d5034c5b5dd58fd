"""The bytes on the wire.

A payload's size depends only on the tensor's length and the codec's settings. Each `*_fields`
function returns typed views of one payload, or of a matrix with one payload a row.
"""

import torch
from torch import Tensor

ALIGNMENT = 4
"""Payloads start on, and are padded to, multiples of this."""

BLOCK = 128
"""Entries that share one scale."""

SMALLEST_SCALE = 2.0**-120
"""Floor on an integer block's scale, which keeps its reciprocal finite."""

SEGMENT_BITS = 16
"""A sparse position is sent as an offset within its segment of 2**16 entries."""

MAX_NUMEL = 2**31 - 1
"""Positions and counts are 32-bit."""


def ceil_div(amount: int, unit: int) -> int:
    return -(-amount // unit)


def _aligned(size: int) -> int:
    return ceil_div(size, ALIGNMENT) * ALIGNMENT


def halves_size(numel: int) -> int:
    return _aligned(2 * numel)


def halves_field(payload: Tensor, numel: int, dtype: torch.dtype) -> Tensor:
    return payload[..., : 2 * numel].view(dtype)


def _code_bytes(numel: int, bits: int) -> int:
    # Biases travel at 8 bits and are often shorter than a block, so those codes are not padded.
    return numel if bits == 8 else ceil_div(numel, BLOCK) * BLOCK * bits // 8


def blocks_size(numel: int, bits: int) -> int:
    return _aligned(2 * ceil_div(numel, BLOCK) + _code_bytes(numel, bits))


def blocks_fields(payload: Tensor, numel: int, bits: int) -> tuple[Tensor, Tensor]:
    """A bfloat16 scale for each block, then the codes as signed bytes.

    At 4 bits, byte i of a block holds entry i in its low half and entry i + 64 in its high half.
    At 1 bit, entries fill each byte from its lowest bit, and a set bit means negative.
    """
    split = 2 * ceil_div(numel, BLOCK)
    codes = payload[..., split : split + _code_bytes(numel, bits)]
    return payload[..., :split].view(torch.bfloat16), codes.view(torch.int8)


def _segments(numel: int) -> int:
    return ceil_div(numel, 1 << SEGMENT_BITS)


def sparse_size(numel: int, count: int) -> int:
    return 4 * _segments(numel) + 4 * count


def sparse_fields(payload: Tensor, numel: int, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """How many entries lie before each segment's end, then their offsets and bfloat16 values."""
    first = 4 * _segments(numel)
    second = first + 2 * count
    return (
        payload[..., :first].view(torch.int32),
        payload[..., first:second].view(torch.int16),
        payload[..., second : second + 2 * count].view(torch.bfloat16),
    )
