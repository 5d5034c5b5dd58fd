"""Rank 0's record of a run, on the screen and in the run folder."""

import dataclasses
import math
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack

import thinwire
from thinwire.console import in_bytes, plain, progress_bar
from thinwire.recipes.files import move_run_aside
from thinwire.recipes.options import Training
from thinwire.recipes.task import Task

_SECONDS_BETWEEN_LINES = 5


class Log:
    """A terminal gets one live line. Anywhere else, standard output gets plain ones."""

    def __init__(
        self,
        job: thinwire.Job,
        task: Task,
        options: Training,
        wire: thinwire.Wire,
        steps: tuple[int, int | None],
        stack: ExitStack,
    ) -> None:
        """`steps` are the one that was restored and the last. `stack` closes what it opens."""
        (done, self._last), stats, folder = steps, wire.stats(), options.run_dir
        self._wire, self._has_peers, self._printed_at = wire, job.world_size > 1, -math.inf
        if not done:
            move_run_aside(folder)
        thinwire.record_bad_samples(folder, task.left_out, task.loader.epoch)
        facts = {"ranks": job.world_size, "compress": stats.spec, "kernels": stats.kernels}
        settings = dataclasses.asdict(options) | facts
        self._metrics = stack.enter_context(thinwire.Metrics(folder, settings, done))
        size = sum(param.numel() for param in task.model.parameters())
        _print(
            f"training {size:,} parameters on {job.world_size} rank{'s' * self._has_peers} "
            f"({job.device.type}), with {stats.spec} on {stats.kernels} kernels"
        )
        bar = progress_bar("training", self._last, done=done, redirect=True)
        self._bar = stack.enter_context(bar) if sys.stdout.isatty() else None

    def advance(self) -> None:
        if self._bar:
            self._bar(1)

    def training(self, step: int, values: Mapping[str, float]) -> None:
        stats = self._wire.stats()
        traffic = {"wire/bytes_sent": stats.bytes_sent, "wire/ratio": stats.ratio}
        self._metrics.record(step, {**values, **traffic})
        text = f"loss {values['train/loss']:.4f}  {values['time/step'] * 1000:.0f} ms/step"
        text += f"  {stats.ratio:.1f}× fewer bytes" * self._has_peers
        if self._bar:
            self._bar(0, text)
        elif step == self._last or time.monotonic() - self._printed_at >= _SECONDS_BETWEEN_LINES:
            self._printed_at = time.monotonic()
            self._print_step(step, text)

    def evaluation(self, step: int, scores: Mapping[str, float]) -> None:
        self._metrics.record(step, scores)
        self._print_step(step, "  ".join(f"{name} {value:.4f}" for name, value in scores.items()))

    def finish(self, seconds: float) -> None:
        sent = f", and sent {in_bytes(self._wire.stats().bytes_sent)} a rank"
        _print(f"trained for {seconds:.1f} s{sent * self._has_peers}")

    def _print_step(self, step: int, text: str) -> None:
        _print(f"step {step}{f'/{self._last}' if self._last else ''}  {text}")


def _print(text: str) -> None:
    print(plain(text), flush=True)
