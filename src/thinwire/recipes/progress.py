"""Show how training is going: one live line on a terminal, and plain lines anywhere else."""

import sys
import time
from collections.abc import Mapping

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from thinwire.console import plain

_SECONDS_BETWEEN_PLAIN_LINES = 5


class Display:
    def __init__(self, steps: int | None) -> None:
        self._steps = steps
        self._printed_at = -float("inf")
        self._bar = Progress(
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.description}", markup=False),
            refresh_per_second=4,
            transient=True,
            disable=not sys.stdout.isatty(),
        )
        self._task = self._bar.add_task("", total=steps)
        self._bar.start()

    def advance(self, step: int) -> None:
        self._bar.update(self._task, completed=step)

    def show_training(self, step: int, values: Mapping[str, float], ratio: float | None) -> None:
        text = f"loss {values['train/loss']:.4f}  {values['time/step'] * 1000:.0f} ms/step"
        if ratio is not None:
            text += f"  {ratio:.1f}× fewer bytes"
        self._bar.update(self._task, description=text)
        due = time.monotonic() - self._printed_at >= _SECONDS_BETWEEN_PLAIN_LINES
        if self._bar.disable and (due or step == self._steps):
            self._printed_at = time.monotonic()
            self._print_step(step, text)

    def show_evaluation(self, step: int, values: Mapping[str, float]) -> None:
        self._print_step(step, "  ".join(f"{name} {value:.4f}" for name, value in values.items()))

    def print(self, text: str) -> None:
        print(plain(text), flush=True)  # While the bar is live, rich puts this above it.

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def _print_step(self, step: int, text: str) -> None:
        self.print(f"step {step}{f'/{self._steps}' if self._steps else ''}  {text}")
