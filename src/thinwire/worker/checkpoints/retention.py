"""Which checkpoints a folder keeps. Each manifest hands this on to the next."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

Direction = Literal["min", "max"]
DIRECTIONS: tuple[Direction, ...] = ("min", "max")


class Scored(NamedTuple):
    step: int
    score: float


def best_of(direction: Direction, candidates: Iterable[Scored | None]) -> Scored | None:
    """Of equals, the first."""
    choose = min if direction == "min" else max
    return choose(filter(None, candidates), key=lambda each: each.score, default=None)


@dataclass(frozen=True, kw_only=True)
class Retention:
    keep: int | None = None
    best: Direction | None = None
    """Which way a score is better, once any job in the folder has said."""
    protected_through: int = -1
    """Steps up to this were kept under other settings, and are never deleted."""
    last_finite: int | None = None
    scores: Mapping[Direction, Scored] = field(default_factory=dict)
    """The lowest and the highest."""

    @staticmethod
    def from_json(fields: Mapping[str, Any]) -> "Retention":
        scores = {direction: Scored(*each) for direction, each in fields["scores"].items()}
        return Retention(**{**fields, "scores": scores})

    @property
    def directions(self) -> tuple[Direction, ...]:
        """Those in which the best may lie."""
        return (self.best,) if self.best else DIRECTIONS

    def under(self, keep: int | None, best: Direction | None, newest: int) -> "Retention":
        """For a job with these settings, in a folder whose steps reach `newest`."""
        keeps_fewer = keep is not None and (self.keep is None or keep < self.keep)
        has_turned = best and self.best and best != self.best
        protected = newest if keeps_fewer or has_turned else self.protected_through
        return replace(self, keep=keep, best=best or self.best, protected_through=protected)

    def among(self, steps: Iterable[int]) -> "Retention":
        """A best checkpoint that is gone makes way for the next."""
        held = set(steps)
        gone = {k for k, v in self.scores.items() if k in self.directions and v.step not in held}
        return replace(self, scores={k: v for k, v in self.scores.items() if k not in gone})

    def objection_to(self, step: int, score: float | None, *, is_finite: bool) -> str | None:
        """Why saving this step again would lose a checkpoint that must be kept."""
        if step == self.last_finite and not is_finite:
            return "its weights were finite then, and are not now"
        if score is not None:
            for direction in self.directions:
                best = best_of(direction, [Scored(step, score), self.scores.get(direction)])
                if best and best.step == step and best.score != score:
                    return "it is the best, and now scores worse"
        return None

    def after(self, step: int, score: float | None, *, is_finite: bool) -> "Retention":
        if not is_finite:
            return self
        new = None if score is None else Scored(step, score)
        scores = {each: best_of(each, [self.scores.get(each), new]) for each in DIRECTIONS}
        return replace(self, last_finite=step, scores={k: v for k, v in scores.items() if v})

    def wanted(self, steps: Iterable[int]) -> set[int]:
        ordered = sorted(steps)
        best = {self.scores[each].step for each in self.directions if each in self.scores}
        return {
            *(ordered[-self.keep :] if self.keep else ordered),
            *(step for step in ordered if step <= self.protected_through),
            *(step for step in ordered if step in best or step == self.last_finite),
        }
