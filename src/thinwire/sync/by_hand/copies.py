"""Tell a tensor that holds gradients from a loss or a metric.

It goes by their values, since a flattened copy shares nothing else with `.grad`.
"""

import torch
from torch import Tensor, nn

_FEWEST_ENTRIES = 8
"""Fewer could be alike by chance."""

_PIECES = _WINDOW = 64


def could_be_gradient(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_plain and tensor.is_floating_point() and tensor.numel() >= _FEWEST_ENTRIES


@torch.no_grad()
def gradients_in(tensor: Tensor, params: list[Tensor]) -> list[Tensor]:
    """Some of those whose gradient it holds, at any place and scale, and in any type.

    A gradient's largest entry is mostly the largest of its piece of the tensor, too. That gives a
    few places at which to compare.
    """
    if not tensor.untyped_storage().nbytes():  # Sharding libraries free a buffer in place.
        return []
    flat = tensor.flatten()
    pieces = flat.chunk(_PIECES)
    peaks = torch.stack([n * len(pieces[0]) + each.abs().argmax() for n, each in enumerate(pieces)])
    grads = {p: p.grad for p in params if p.grad is not None and could_be_gradient(p.grad)}
    return [
        param
        for param, grad in grads.items()
        if grad.data_ptr() == tensor.data_ptr() or _lies_in(flat, peaks, grad.flatten())
    ]


def _lies_in(flat: Tensor, peaks: Tensor, grad: Tensor) -> bool:
    peak = int(grad.abs().argmax())
    start, end = max(peak - _WINDOW // 2, 0), min(peak + _WINDOW // 2, len(grad))
    own = (grad[start:end].float() / grad[peak].float()).to(flat.device)
    # One that is level, or nearly all zeros, could pass for a metric.
    if ((own.abs() > 0.01) & (own.abs() < 0.99)).sum() < _FEWEST_ENTRIES // 2:
        return False
    places = peaks[:, None] + torch.arange(start - peak, end - peak, device=flat.device)
    windows = flat[places.clamp(0, len(flat) - 1)].float() / flat[peaks, None].float()
    return bool(torch.isclose(windows, own, rtol=0.02, atol=0.001).all(dim=1).any())
