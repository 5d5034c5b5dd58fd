"""What a recipe gives the training loop."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor, nn

import thinwire
from thinwire.recipes.files import BEST, MODEL
from thinwire.recipes.loading import Epochs


class Schedule(Protocol):
    """For a rate that follows the scores. It is checkpointed."""

    def note(self, score: float) -> None:
        """At the end of each epoch."""

    def is_over(self) -> bool: ...


class Piece(NamedTuple):
    """One of the batches whose gradients add up to a step."""

    parts: Sequence[Any]
    """Each has a tensor's `to`."""
    divisor: float
    """Of its loss."""
    is_last: bool


@dataclass(frozen=True, kw_only=True)
class Task:
    """What one rank trains, on what, and how it is evaluated."""

    recipe: str
    details: Mapping[str, Any]
    """Saved with the weights: what it takes to build the model again."""
    identity: Mapping[str, Any] | None = None
    """What may never change within a run, if that is not `details`."""
    from_folder: Mapping[str, Any] = field(default_factory=dict)
    """What was chosen by the run folder's contents. A machine that joins must have the same."""
    data: Sequence[Any]
    """All that it is trained and evaluated on, as the parts of a fingerprint."""
    model: nn.Module
    model_files: Callable[[int | None], Sequence[str]] = lambda _: [MODEL]
    """Where an evaluation saves it, given the epoch that has just ended, if any."""
    best_file: str = BEST
    stale_files: Callable[[], Iterable[Path]] = tuple
    """Models to delete once those are saved."""
    optimizer: torch.optim.Optimizer
    spec: str
    clip: float = 0.0
    """A limit on the gradient's norm. `dgc` takes its own, in the spec."""
    last_step: int | None = None
    last_epoch: int | None = None
    """With neither, it goes on until the schedule is over."""
    why_over: Callable[[int], str] | None = None
    """Given the step at which the run has ended, a sentence that says why."""
    epochs: Epochs | None = None
    """The passes over `loader`, if they count. Each ends with an evaluation."""
    rate: Callable[[int], float]
    """The learning rate, given the steps done: those of `epochs`, if there are any."""
    schedule: Schedule | None = None
    loader: thinwire.DataLoader[Any]
    """Gives a sequence of tensors for each step, which --accumulate splits."""
    pieces: Callable[[Any], Iterable[Piece]] | None = None
    """Makes those batches in another way."""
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
    evaluate_every: int | None = None
    """In steps."""
    on_start: Callable[[], None] | None = None
    """Called on every rank, once it is certain that there will be training."""
    on_evaluation: Callable[[int, int | None, float, float], None] | None = None
    """Every rank is told the step, the epoch that it ends, the score and its seconds so far."""
    on_record: Callable[[int, Mapping[str, float]], None] | None = None
    """Rank 0 is told each step's metrics."""
    score: str
    """The result of `evaluate` that decides which model is best."""
    best: Literal["min", "max"]
    steady_loss: str = "validation/loss"
    """A result of `evaluate` that depends on the weights and the data, and not on the batches."""
