"""Samples from which codecs estimate quantiles."""

from torch import Tensor

from thinwire.kernels.reference import random_positions


def sample(values: Tensor, count: int, seed: int) -> Tensor:
    """All of the values, if they are no more than `count`."""
    if len(values) <= count:
        return values
    return values[random_positions(len(values), count, seed, values.device)]
