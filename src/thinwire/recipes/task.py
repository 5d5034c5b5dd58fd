"""What a recipe gives the training loop."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn

import thinwire
from thinwire.recipes.files import BEST, MODEL


class Schedule(Protocol):
    """For a rate that follows the scores. It is checkpointed, and `done` counts steps."""

    def note(self, done: int, score: float) -> None: ...

    def is_over(self, done: int) -> bool: ...


@dataclass(frozen=True, kw_only=True)
class Task:
    """What one rank trains, on what, and how it is evaluated."""

    recipe: str
    details: Mapping[str, Any]
    """Saved with the weights: what it takes to build the model again."""
    identity: Mapping[str, Any] | None = None
    """What may never change within a run, if that is not `details`."""
    data: Sequence[Any]
    """All that it is trained and evaluated on, as the parts of a fingerprint."""
    model: nn.Module
    model_files: Callable[[int, bool], Sequence[str]] = lambda _, best: [MODEL, *[BEST] * best]
    """Where to save it, given the steps done and whether it is the best so far."""
    optimizer: torch.optim.Optimizer
    spec: str
    clip: float = 0.0
    """A limit on the gradient's norm. `dgc` takes its own, in the spec."""
    steps: int | None
    """Without any, it goes on until `last_step`, or until the schedule is over."""
    last_step: int | None = None
    steps_done: Callable[[int], int] = lambda step: step
    """How many of `steps` a restored step stands for: an epoch's length depends on the ranks."""
    rate: Callable[[int], float]
    """The learning rate, given the number of steps done."""
    schedule: Schedule | None = None
    loader: thinwire.DataLoader[Any]
    """Gives a sequence of tensors for each step, which --accumulate splits."""
    pieces: Callable[[Any], Iterable[Sequence[Any]]] | None = None
    """Makes those batches in another way. Each of their parts has a tensor's `to`."""
    held_out: thinwire.DataLoader[Any] | None = None
    """The loader that `evaluate` uses, if any, so that its bad samples are listed too."""
    left_out: Mapping[str, str] = field(default_factory=dict)
    """The errors of bad samples that were found beforehand, to be listed with the loaders' own."""
    loss: Callable[..., Tensor]
    """Takes the model, then the tensors of a batch."""
    loss_unit: float = 1.0
    """In which it is recorded."""
    evaluate: Callable[[nn.Module], dict[str, float]]
    """Runs on every rank, and gives the same result on each."""
    evaluate_every: int
    score: str
    """The result of `evaluate` that decides which model is best."""
    best: Literal["min", "max"]
    steady_loss: str = "validation/loss"
    """A result of `evaluate` that depends on the weights and the data, and not on the batches."""
