"""Any tensors as one run of bytes, which states their types and shapes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from thinwire.codecs.composed import split
from thinwire.errors import UsageError
from thinwire.kernels.layout import aligned

_NAMES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64"
_DTYPES = [getattr(torch, name) for name in f"{_NAMES} float8_e4m3fn float8_e5m2".split()]


def to_bytes(tensors: object, device: torch.device, author: str) -> Tensor:
    """`tensors` are what `author` returned."""
    if not isinstance(tensors, Sequence):
        raise UsageError(f"{author} must return a tuple of tensors, not a {type(tensors).__name__}")
    words, bodies = [], []
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            kind = type(tensor).__name__
            raise UsageError(f"{author} returned a {kind}; only tensors can be sent")
        if tensor.dtype not in _DTYPES or tensor.layout != torch.strided:
            kind = str(tensor.dtype if tensor.layout == torch.strided else tensor.layout)
            raise UsageError(f"{author} returned a tensor of {kind}, which cannot be sent")
        words += [tensor.dim() << 8 | _DTYPES.index(tensor.dtype), *tensor.shape]
        flat = tensor.new_empty(tensor.numel(), device=device)
        flat.view(tensor.shape).copy_(tensor.detach())
        body = flat.view(torch.uint8)
        bodies += [body, body.new_zeros(aligned(len(body)) - len(body))]
    header = torch.tensor([len(words), *words], dtype=torch.int32, device=device)
    return torch.cat([header.view(torch.uint8), *bodies])


def from_bytes(message: Tensor) -> list[Tensor]:
    """Copies, which their reader may change. Padding after the message is ignored."""
    length, rest = split(message, 1, torch.int32)
    header, rest = split(rest, int(length), torch.int32)
    words, tensors = header.tolist(), []
    while words:
        dims, kind = divmod(words.pop(0), 1 << 8)
        shape, words = words[:dims], words[dims:]
        tensor = rest.new_empty(math.prod(shape), dtype=_DTYPES[kind])
        tensor.view(torch.uint8).copy_(rest[: tensor.nbytes])
        tensors.append(tensor.view(shape))
        rest = rest[aligned(tensor.nbytes) :]
    return tensors
