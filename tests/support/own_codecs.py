"""Codecs as a user writes them."""

from dataclasses import dataclass

import torch

import thinwire


@dataclass
class Peaks(thinwire.Codec):
    """Its messages differ in length between ranks."""

    share: float = 0.5

    def encode(self, grad):
        positions = (grad.abs() > self.share * grad.abs().max()).flatten().nonzero().flatten()
        return positions.int(), grad.flatten()[positions]

    def decode(self, message, shape):
        positions, values = message
        return torch.zeros(shape.numel()).index_copy(0, positions.long(), values).view(shape)


class CoinFlips(thinwire.Codec):
    """It sends no positions, and draws them again."""

    unbiased = True

    def encode(self, grad):
        return (grad[torch.rand(grad.shape) < 0.5],)

    def decode(self, message, shape):
        return torch.zeros(shape).masked_scatter(torch.rand(shape) < 0.5, 2 * message[0])
