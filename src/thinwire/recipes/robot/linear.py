"""A linear layer that multiplies with oneDNN where that is faster than torch's own choice.

Products are most of an update's time, and on AMD's processors MKL leaves AVX-512 unused.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_FEWEST_MULTIPLICATIONS = 2**21
"""Below this, oneDNN's time to start outweighs any gain."""
_WORTH_IT = 0.75
_TRIALS = 5


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


@functools.cache
def onednn_is_faster() -> bool:
    x = torch.ones(256, 256)

    def seconds(multiply: Callable[[Tensor, Tensor], Tensor]) -> float:
        started = time.perf_counter()
        multiply(x, x)
        return time.perf_counter() - started

    try:
        trials = [(seconds(_product), seconds(nn.functional.linear)) for _ in range(_TRIALS)]
    except (AttributeError, RuntimeError):  # The operator is private, and not in every build.
        return False
    onednn, stock = map(min, zip(*trials, strict=True))
    return onednn < _WORTH_IT * stock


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


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        is_large = input.numel() * self.out_features >= _FEWEST_MULTIPLICATIONS
        if not (is_large and input.is_cpu and onednn_is_faster()):
            return nn.functional.linear(input, weight, bias)
        through = _ThroughOneDNN.apply if torch.is_grad_enabled() else _product
        return through(input, weight, bias)
