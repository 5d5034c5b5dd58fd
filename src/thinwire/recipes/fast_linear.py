"""Matrix products through oneDNN where that is faster: on AMD's, MKL leaves AVX-512 unused."""

import functools
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

_FEWEST_MULTIPLICATIONS = 2**21
"""Below this, oneDNN's time to start outweighs any gain."""


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear`."""
    if (
        torch.compiler.is_compiling()
        or x.numel() * weight.shape[0] < _FEWEST_MULTIPLICATIONS
        or not (x.is_cpu and x.ndim == 2 and x.dtype == weight.dtype == torch.float32)
        or torch.is_autocast_enabled("cpu")
        or not onednn_is_faster()
    ):
        return nn.functional.linear(x, weight, bias)
    return (_ThroughOneDNN.apply if torch.is_grad_enabled() else _product)(x, weight, bias)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


@functools.cache
def onednn_is_faster() -> bool:
    """By the machine and not by a trial, so that a resumed run rounds as it did before."""
    # Batches of text differ in size, and plans for the default 1,024 shapes pin gigabytes of heap.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "64")
    try:
        _product(torch.ones(1, 1), torch.ones(1, 1))
        is_amd = "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    except (AttributeError, OSError, RuntimeError):  # The operator is private.
        return False
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _ThroughOneDNN(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(x, weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (for_x, for_weight, for_bias) = context.saved_tensors, context.needs_input_grad
        return (
            _product(grad, weight.t()) if for_x else None,
            _product(grad.t(), x.t()) if for_weight else None,
            grad.sum(dim=0) if for_bias else None,
        )
