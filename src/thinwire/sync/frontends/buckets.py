"""Pack parameters into buckets, for front ends that have no DDP to do it."""

from collections import Counter

import torch

from thinwire.sync.params import ParamState, Tensors, split_among

FIRST_BUCKET_BYTES, BUCKET_BYTES = 2**20, 25 * 2**20
"""As in DDP: a small one to start the link early, then large ones to use it well."""


def make_buckets(params: list[ParamState]) -> list[Tensors]:
    """In the order of launch: the last parameters first, as a backward pass tends to reach them."""
    full: list[list[ParamState]] = []
    filling: dict[torch.dtype, list[ParamState]] = {}
    sizes: Counter[torch.dtype] = Counter()
    for param in reversed(params):
        dtype = param.tensor.dtype
        filling.setdefault(dtype, []).append(param)
        sizes[dtype] += param.tensor.nbytes
        if sizes[dtype] >= (BUCKET_BYTES if full else FIRST_BUCKET_BYTES):
            full.append(filling.pop(dtype))
            del sizes[dtype]
    return [_bucket_of(members) for members in (*full, *filling.values())]


def _bucket_of(members: list[ParamState]) -> Tensors:
    return split_among(members[0].tensor.new_zeros(sum(each.numel for each in members)), members)
