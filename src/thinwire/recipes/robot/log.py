"""Rank 0's record of a run, on the screen and in the run folder."""

import time
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from thinwire import Metrics
from thinwire.console import plain

_SECONDS_BETWEEN_LINES = 5


class Outcome(NamedTuple):
    """Of one episode."""

    reward: float
    steps: int
    success: bool | None
    noise: float


class Log:
    def __init__(self, metrics: Metrics, done: int) -> None:
        self._metrics = metrics
        self._unrecorded: list[Outcome] = []
        self._unshown: list[Outcome] = []
        self._shown_at = self._recorded_at = time.monotonic()
        self._shown_update = self._recorded_update = done

    def note(self, outcomes: Sequence[Outcome]) -> None:
        self._unrecorded += outcomes
        self._unshown += outcomes

    def record(self, update: int, values: Mapping[str, float], *, is_last: bool) -> None:
        now, outcomes = time.monotonic(), self._unrecorded
        seconds = max(now - self._recorded_at, 1e-9)
        rates = {
            "time/updates_per_second": (update - self._recorded_update) / seconds,
            "time/steps_per_second": sum(each.steps for each in outcomes) / seconds,
        }
        greedy = _means("greedy", [each for each in outcomes if not each.noise])
        self._metrics.record(
            update, {**values, **_means("trajectory", outcomes), **greedy, **rates}
        )
        self._unrecorded, self._recorded_at, self._recorded_update = [], now, update
        if is_last or now - self._shown_at >= _SECONDS_BETWEEN_LINES:
            words = [f"update {update:,}", f"{values['replay/episodes']:,.0f} episodes"]
            words += [f"{k[1:]} {v:.2f}" for k, v in _means("", self._unshown).items()]
            words.append(f"{(update - self._shown_update) / (now - self._shown_at):,.0f} updates/s")
            print(plain("  ".join(words)), flush=True)
            self._unshown, self._shown_at, self._shown_update = [], now, update


def _means(group: str, outcomes: Sequence[Outcome]) -> dict[str, float]:
    columns: dict[str, list[float]] = {
        "reward": [each.reward for each in outcomes],
        "num_steps": [each.steps for each in outcomes],
        "success": [each.success for each in outcomes if each.success is not None],
    }
    return {f"{group}/{name}": fmean(values) for name, values in columns.items() if values}
