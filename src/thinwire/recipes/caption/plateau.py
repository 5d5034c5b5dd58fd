"""A learning rate that shrinks when the validation loss stops falling."""

import math
from collections.abc import Mapping
from typing import Any


class Plateau:
    def __init__(self, first: float, factor: float, patience: int) -> None:
        self._first, self._factor, self._patience = first, factor, patience
        self._best, self._waited, self._shrinks = math.inf, 0, 0

    def rate(self, done: int) -> float:
        return self._first * self._factor**self._shrinks

    def note(self, score: float) -> None:
        self._waited = 0 if score < self._best else self._waited + 1
        self._best = min(self._best, score)
        if self._waited > self._patience:
            self._waited, self._shrinks = 0, self._shrinks + 1

    def is_over(self) -> bool:
        return False

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "waited": self._waited, "shrinks": self._shrinks}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._best, self._waited, self._shrinks = state["best"], state["waited"], state["shrinks"]
