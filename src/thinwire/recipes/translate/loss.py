"""The output layer and its cross-entropy in one, a few rows at a time.

A batch's logits take a hundred megabytes, and autograd would make four such tensors. Here each
row's gradient is worked out as soon as its loss is, so that no logits are kept.
"""

from typing import Any

import torch
from torch import Tensor

from thinwire.recipes.fast_linear import linear

_LOGITS_AT_ONCE = {"cpu": 2**21, "cuda": 2**26}


# Its loop would be compiled again for each number of rows. `torch.compiler.disable` does the same,
# but imports the compiler, which takes seconds.
@torch._disable_dynamo
def summed_loss(
    rows: Tensor, weight: Tensor, bias: Tensor, words: Tensor, smoothing: float
) -> Tensor:
    """In nats. As in fairseq, `smoothing` is spread over all words but the right one."""
    return _Loss.apply(rows, weight, bias, words, smoothing, torch.is_grad_enabled())


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        rows: Tensor,
        weight: Tensor,
        bias: Tensor,
        words: Tensor,
        smoothing: float,
        learns: bool,
    ) -> Tensor:
        each = smoothing / (len(weight) - 1)
        right, total = 1 - smoothing - each, weight.new_zeros(())
        gradients = [torch.zeros_like(tensor) for tensor in (rows, weight, bias) if learns]
        count = max(_LOGITS_AT_ONCE.get(rows.device.type, 2**24) // len(weight), 256)
        for part in (slice(start, start + count) for start in range(0, len(rows), count)):
            log_probs = linear(rows[part], weight, bias).log_softmax(1, dtype=weight.dtype)
            wanted = words[part, None]
            total -= right * log_probs.gather(1, wanted).sum()
            if smoothing:
                total -= each * log_probs.sum()
            if learns:
                errors = log_probs.exp_().sub_(each) if smoothing else log_probs.exp_()
                errors.scatter_(1, wanted, errors.gather(1, wanted) - right)
                gradients[0][part] = linear(errors, weight.T)
                gradients[1] += linear(errors.T, rows[part].T)
                gradients[2] += errors.sum(0)
        context.save_for_backward(*gradients)
        return total

    @staticmethod
    def backward(context: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return *(each * scale for each in context.saved_tensors), None, None, None
