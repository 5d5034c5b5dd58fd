"""Rank 0's record of a run, on the screen and in the run folder."""

import dataclasses
from collections.abc import Mapping
from typing import Self

import thinwire
from thinwire.data.ledger import FaultList
from thinwire.diagnose.explain import BAD_SAMPLES
from thinwire.recipes import run_folder
from thinwire.recipes.files import writing_in
from thinwire.recipes.options import Training
from thinwire.recipes.progress import Display
from thinwire.recipes.task import Task
from thinwire.terminal import in_bytes
from thinwire.worker.metrics import Metrics


class Log:
    def __init__(
        self,
        job: thinwire.Job,
        task: Task,
        options: Training,
        wire: thinwire.Wire,
        done: int,
        last: int | None,
    ) -> None:
        self._task, self._wire, self._folder = task, wire, options.run_dir
        self._has_peers = job.world_size > 1
        stats = wire.stats()
        facts = {"ranks": job.world_size, "compress": stats.spec, "kernels": stats.kernels}
        if not done:
            run_folder.move_aside(self._folder)
        with writing_in(self._folder):
            bad_samples = FaultList(self._folder / BAD_SAMPLES)
            for fault in task.left_out:
                bad_samples.add(fault, task.loader.epoch)
        self._metrics = Metrics(self._folder, dataclasses.asdict(options) | facts, done)
        self.display = Display(last)
        size = sum(param.numel() for param in task.model.parameters())
        self.display.print(
            f"training {size:,} parameters on {job.world_size} rank{'s' * self._has_peers} "
            f"({job.device.type}), with {stats.spec} on {stats.kernels} kernels"
        )

    def training(self, step: int, own_values: Mapping[str, float]) -> None:
        stats = self._wire.stats()
        values = {**own_values, "wire/bytes_sent": stats.bytes_sent, "wire/ratio": stats.ratio}
        self._metrics.record(step, values)
        self.display.show_training(step, values, stats.ratio if self._has_peers else None)

    def evaluation(self, step: int, scores: Mapping[str, float]) -> None:
        self._metrics.record(step, scores)
        self.display.show_evaluation(step, scores)

    def save_model(self, done: int, *, is_best: bool) -> None:
        task = self._task
        for name in task.model_files(done, is_best):
            run_folder.save_model(self._folder, task.model, task.recipe, task.details, name)

    def finish(self, seconds: float) -> None:
        text = f"trained for {seconds:.1f} s"
        if self._has_peers:
            text += f", and sent {in_bytes(self._wire.stats().bytes_sent)} a rank"
        self.display.print(text)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.display.close()
        self._metrics.__exit__(*exception)
