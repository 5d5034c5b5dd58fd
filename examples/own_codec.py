"""A new compression method, which any script can then use by name.

thinwire run -n 2 --compress examples.own_codec:RowPeaks:keep=8 examples/ddp.py
"""

from dataclasses import dataclass

import torch

import thinwire


@dataclass
class RowPeaks(thinwire.Codec):
    """Send the largest entries of each row, as bfloat16."""

    keep: int = 4

    def encode(self, grad):
        rows = torch.atleast_2d(grad).flatten(1)
        columns = rows.abs().topk(min(self.keep, rows.shape[1])).indices
        return rows.gather(1, columns).bfloat16(), columns.int()

    def decode(self, message, shape):
        values, columns = message
        rows = values.new_zeros(len(values), shape.numel() // len(values))
        return rows.scatter(1, columns.long(), values).view(shape)
