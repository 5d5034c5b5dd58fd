"""The parts that a method is made of: a `Reducer`, `UpdateRule`s, and their `Traits`."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, fields
from typing import Any

from torch import Tensor

from thinwire.comm.costs import Collective, Traffic
from thinwire.comm.pipeline import Stages
from thinwire.kernels.interface import Factor
from thinwire.sync.context import Context
from thinwire.sync.events import Listener
from thinwire.sync.params import Key, ParamState, Tensors


@dataclass(frozen=True)
class Step:
    """One synchronised backward pass."""

    index: int = 0
    loss_scale: Factor = 1.0
    """Gradients arrive and leave multiplied by this, while state and payloads are unscaled."""
    shrink: Factor = 1.0
    """The factor that local clipping applies."""
    in_place: bool = False
    """Whether the gradients are `.grad` itself, with a single zero for each that is missing."""

    @functools.cached_property
    def gain(self) -> Factor:
        return self.shrink / self.loss_scale


@dataclass(frozen=True, kw_only=True)
class Traits:
    """All that the engine and the front ends know about a method."""

    collective: Collective | None = None
    clip: float | None = None
    """A limit on the gradient's norm, which each rank applies before anything is sent."""
    feeds_back: bool = False
    """Gradients enter its state, so a pass that the script discards must be undone."""
    holds_backlog: bool = False
    """Its residual is worth many steps, and is not one step's rounding error."""
    sets_results_aside: bool = False
    """A result must never be fed in again as if it were a gradient.

    Only plain error feedback can take one back: momentum, votes and lost errors would compound.
    """
    runs_users_code: bool = False
    """Such code may draw from torch's generator, so it must not run beside the script's own."""
    follows_steps: bool = False
    """Ranks must agree on the step's index, as in a warm-up or a shared random choice."""
    keeps_gradients_local: bool = False
    """It exchanges something else, around the optimizer's step."""
    keeps_weights_apart: bool = False
    """Ranks' weights differ, and `synced` holds those that they share."""
    skips_buckets: bool = False
    """Backward passes may go around DDP's reducer."""

    @staticmethod
    def of_all(parts: Iterable["Traits"]) -> "Traits":
        """Whatever one part needs, the whole needs."""
        first, *others = [*parts] or [Traits()]
        for other in others:
            both = {f.name: getattr(first, f.name) or getattr(other, f.name) for f in fields(first)}
            if other.collective not in (None, both["collective"]):
                both["collective"] = "mixed"
            first = Traits(**both)
        return first


class Reducer(ABC):
    """Turns each rank's tensors into the same bits on every rank: their mean, or an estimate."""

    traits = Traits(collective="all-reduce")

    def __init__(self, context: Context) -> None:
        self.context = context

    def begin(self, step: Step) -> None:  # noqa: B027
        """Prepare for a step, before its first tensors."""

    @abstractmethod
    def reduce(self, tensors: Tensors, step: Step) -> Stages:
        """Overwrite them with what all ranks agree on."""

    def traffic(self) -> Traffic | None:
        """What an average step is expected to send, if there is a model of that."""
        return None


class UpdateRule(Listener):
    """Acts around the optimizer's step, which it hears of as a listener."""

    traits = Traits()

    def __init__(self, context: Context) -> None:
        self.context = context

    def look_back(self) -> None:
        """A backward pass, synchronised or not, is about to add to a gradient."""

    def begin(self, step: Step) -> None:
        """A backward pass has made its first gradients."""

    def end(self, grads: Tensors, step: Step) -> Stages:
        """It has made its last, and their exchange may be under way."""
        yield from ()

    def deliver(self, grads: Tensors, step: Step) -> None:
        """See the gradients as they go back to the script."""

    def traffic(self) -> Traffic | None:
        return None

    def objection(self) -> str | None:
        """What it has found in the script that it does not suit. All ranks find the same."""
        return None

    def synced(self) -> AbstractContextManager[None]:
        """Hold the weights that all ranks share."""
        return nullcontext()

    def flush(self, *, exactly: bool = False) -> None:
        """Leave all ranks with the same weights, `exactly` by sending them uncompressed."""

    def convert_owed(self, owed: dict[ParamState, Tensor]) -> None:
        """Turn these residuals into the plain gradients that would have the same effect."""

    def retire(self) -> None:
        """Leave the optimizer to step by itself again."""

    def progress(self) -> dict[str, Any]:
        """Plain values that are saved beside the tensors, and are the same on every rank."""
        return {}

    def resume(self, progress: Mapping[str, Any]) -> None:
        """Take up saved progress. The parameters' state has been loaded."""


class Strategy:
    """A method at work on one model. A subclass may replace its parts as a step begins."""

    chosen: str | None = None
    """The spec of the method in use, if this strategy chooses one itself."""

    def __init__(self, reducer: Reducer | None, *rules: UpdateRule) -> None:
        """The reducer is for gradients. A rule that exchanges something else has its own."""
        self.reducer, self.rules = reducer, rules
        self.traits = self._current_traits()

    def start(self) -> None:
        for rule in self.rules:
            rule.listen()
            rule.context.cleanup.callback(rule.stop_listening)

    def begin(self, step: Step) -> None:
        for part in filter(None, (*self.rules, self.reducer)):
            part.begin(step)
        self.traits = self._current_traits()

    def reduce(self, grads: Tensors, step: Step) -> Stages:
        if self.reducer and not self.traits.keeps_gradients_local:
            yield from self.reducer.reduce(grads, step)

    def end(self, grads: Tensors, step: Step) -> Stages:
        for rule in self.rules:
            yield from rule.end(grads, step)

    def traffic(self) -> Traffic | None:
        parts = filter(None, (*self.rules, self.reducer))
        return next(filter(None, (part.traffic() for part in parts)), None)

    def owed(self) -> dict[ParamState, Tensor]:
        """The gradients that it has yet to deliver. Its state is of no use afterwards."""
        params = self.reducer.context.params if self.reducer else ()
        owed = {param: param.flat(Key.RESIDUAL) for param in params if Key.RESIDUAL in param.state}
        for rule in self.rules:
            rule.convert_owed(owed)
        return owed

    def retire(self) -> None:
        """Make way for another strategy on the same parameters."""
        for rule in self.rules:
            rule.retire()
            rule.context.cleanup.close()

    def expecting(
        self, progress: Mapping[str, Any], keys: Collection[str]
    ) -> AbstractContextManager[None]:
        """Make room for saved tensors of these keys, unless the checks within fail."""
        return nullcontext()

    def progress(self) -> dict[str, Any]:
        return {key: value for rule in self.rules for key, value in rule.progress().items()}

    def resume(self, progress: Mapping[str, Any]) -> None:
        for rule in self.rules:
            rule.resume(progress)

    def _current_traits(self) -> Traits:
        traits = [rule.traits for rule in self.rules]
        if self.reducer and not any(each.keeps_gradients_local for each in traits):
            traits.append(self.reducer.traits)
        return Traits.of_all(traits)
