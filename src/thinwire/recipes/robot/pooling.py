"""Instance norm and then a 2×2 max-pool, without ever normalising the full-sized map.

The norm keeps each channel's order, so it can follow the pool if it takes its mean and spread from
before. That saves most of the passes over memory, which are most of an update on images.
"""

from typing import Any

import torch
from torch import Tensor, nn

_EPSILON = 1e-5


class NormedPool(nn.Module):
    """It writes over its input, which must be a convolution's output that nothing else reads."""

    def forward(self, x: Tensor) -> Tensor:
        return _NormedPool.apply(x)


def _by_pixel(x: Tensor) -> Tensor:
    """Images, pixels, channels: a view, where channels are last in memory."""
    return x.permute(0, 2, 3, 1).flatten(1, 2)


class _NormedPool(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        centred = x.detach().contiguous(memory_format=torch.channels_last)
        rows = _by_pixel(centred)
        rows -= rows.mean(dim=1, keepdim=True)
        squares = (rows.mT @ rows).diagonal(dim1=1, dim2=2)  # Unlike a sum, it needs no copy.
        pooled, places = nn.functional.max_pool2d(centred, 2, return_indices=True)
        scale = (squares / rows.shape[1] + _EPSILON).rsqrt()[..., None, None]
        context.save_for_backward(centred, scale, places, normed := pooled * scale)
        return normed

    @staticmethod
    def backward(context: Any, grad: Tensor) -> Tensor:
        centred, scale, places, normed = context.saved_tensors
        grad, pixels = grad * scale, centred[0, 0].numel()
        through_mean, through_spread = (
            _by_pixel(each).sum(dim=1)[..., None, None] / -pixels for each in (grad, grad * normed)
        )
        whole = centred.mul_(through_spread * scale).add_(through_mean)
        _by_pixel(whole).scatter_add_(1, _by_pixel(places), _by_pixel(grad))
        return whole
