"""What a recipe gives the training loop."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

import thinwire


@dataclass(frozen=True, kw_only=True)
class Task:
    """What one rank trains, on what, and how it is judged."""

    recipe: str
    details: Mapping[str, Any]
    """Saved with the weights: what it takes to build the model again."""
    model: nn.Module
    optimizer: torch.optim.Optimizer
    spec: str
    clip: float = 0.0
    """A limit on the gradient's norm. `dgc` takes its own, in the spec."""
    steps: int
    steps_done: Callable[[int], int] = lambda step: step
    """How many of `steps` a restored step stands for: an epoch's length depends on the ranks."""
    rate: Callable[[int], float]
    """The learning rate, given the number of steps done."""
    loader: thinwire.DataLoader[Any]
    """Gives a sequence of tensors for each step, which --accumulate splits."""
    held_out: thinwire.DataLoader[Any] | None = None
    """The loader that `evaluate` uses, if any, so that its bad samples are listed too."""
    loss: Callable[..., Tensor]
    """Takes the model, then the tensors of a batch."""
    evaluate: Callable[[nn.Module], dict[str, float]]
    """Runs on every rank, and gives the same result on each."""
    evaluate_every: int
    score: str
    """The result of `evaluate` that decides which model is best."""
    best: Literal["min", "max"]
