"""The training loop that all recipes share."""

import inspect
import math
import socket
import time
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import thinwire
from thinwire.console import say
from thinwire.recipes.files import LABEL, MODEL_FILES
from thinwire.recipes.log import Log
from thinwire.recipes.loop_state import LoopState
from thinwire.recipes.options import Training
from thinwire.recipes.progress import Progress
from thinwire.recipes.run_folder import RunFolder
from thinwire.recipes.step import train_step
from thinwire.recipes.task import Task


def fit(job: thinwire.Job, task: Task, options: Training) -> None:
    model = _wrap(task.model)
    scaler = torch.amp.GradScaler(job.device.type, enabled=options.precision == "fp16")
    wire = thinwire.compress(model, task.spec, optimizer=task.optimizer, scaler=scaler)
    if options.compile:
        model.compile()
    torch.manual_seed(options.seed + job.rank)  # Weights are shared by now; dropout must differ.
    run = LoopState(job, task, options)
    if all(job.gather(options.fresh)) and not job.is_joining:
        thinwire.start_afresh(options.run_dir, [*MODEL_FILES, LABEL])

    def evaluate() -> dict[str, float]:
        with wire.synced():
            return _evaluate(task)

    with ExitStack() as outer, ExitStack() as stack:
        saved = thinwire.Checkpoints(
            options.run_dir,
            every=options.save_every,
            keep=options.keep,
            best=task.best,
            background=options.background_saves,
            run=run,
            model=model,
            optimizer=task.optimizer,
            scaler=scaler,
            wire=wire,
            schedule=task.schedule,
            loader=task.loader,
            held_out=task.held_out,
        )
        restored = run.resume(stack.enter_context(saved), evaluate)
        progress = Progress(task, restored)
        run.begin(job, is_over=progress.is_over, why=progress.why_over)
        if job.is_joining and progress.is_over and job.local_rank == 0:
            say(f"the job finished at step {restored}, so its models are on its other machines")
        elif restored and job.rank == 0 and not job.is_joining:
            news = "this run has finished, at" if progress.is_over else "resuming from"
            details = filter(None, [progress.why_over, *run.changes])
            say("; ".join([f"{news} step {restored} in {options.run_dir}", *details]))
        if progress.is_over:
            return
        if task.on_start:
            task.on_start()
        (folder := RunFolder(job, task, options, run)).open(restored)
        log = outer.enter_context(Log(job, task, options, wire, progress))
        if not job.is_joining:
            job.on_rank_0(lambda: log.open(restored))
            if job.rank == 0 and options.fresh:
                say("to resume this run, give the same command without --fresh")
        loop = _Loop(job, task, options, wire, saved, run, progress, folder, log)
        loop.train(model, scaler)
        folder.share_best(loop.settle)
        stack.close()  # Rank 0 may go even then.
        log.finish(run.seconds)


@dataclass
class _Loop:
    """Under --keep-going the ranks may change at each batch, and in each call of `saved`."""

    job: thinwire.Job
    task: Task
    options: Training
    wire: thinwire.Wire
    saved: thinwire.Checkpoints
    run: LoopState
    progress: Progress
    folder: RunFolder
    log: Log
    _timed: int = 0
    _started: float = 0.0

    def train(self, model: DistributedDataParallel, scaler: torch.amp.GradScaler) -> None:
        task, progress, options = self.task, self.progress, self.options
        self._started = time.perf_counter()
        while True:
            for loaded in task.epochs or task.loader:
                self.log.follow_rank_0()
                progress.step += 1
                rate = task.rate(progress.done - 1)
                for group in task.optimizer.param_groups:
                    group["lr"] = rate
                self.run.losses.append(
                    train_step(model, task, loaded, scaler, options, self.job.device)
                )
                self._timed += 1
                self.log.advance()
                self._end_step(rate)
                if progress.is_over:
                    return
            if progress.ends_epoch:  # More ranks have come, and what was left is not a step.
                self._end_step(task.optimizer.param_groups[0]["lr"], is_again=True)
                if progress.is_over:
                    return

    def settle(self) -> None:
        """Drop the ranks that have gone, and give back the samples of a step that did not count."""
        if self.options.keep_going:
            self.saved.wait()

    def _end_step(self, rate: float, *, is_again: bool = False) -> None:
        options, step, score = self.options, self.progress.step, None
        is_evaluating = self.progress.is_evaluation_due
        is_recording = is_evaluating or step % options.log_every == 0
        if is_recording and self.run.losses:
            self._record(rate)
        if is_evaluating and (scores := self._scores_of_all_shares()):
            score = self._note(scores)
            if is_again or not options.save_every or step % options.save_every:
                self.saved.save(step, score)
        self.saved.step(step, score)
        if is_recording:
            self._timed, self._started = 0, time.perf_counter()

    def _record(self, rate: float) -> None:
        run = self.run
        loss, run.losses = _mean_over_ranks(run.losses) / self.task.loss_unit, []
        run.seconds += (seconds := time.perf_counter() - self._started)
        times = {"time/step": seconds / max(self._timed, 1), "time/training": run.seconds}
        self.log.training({"train/loss": loss, "train/lr": rate, **times})
        if not math.isfinite(loss):
            raise thinwire.ThinwireError(
                f"the loss is {loss} at step {self.progress.step}; lower --lr"
            )

    def _scores_of_all_shares(self) -> dict[str, float] | None:
        """They lack a machine's if that goes meanwhile. None if its last step is to come again."""
        self.settle()
        while self.progress.is_evaluation_due:
            ranks = self.job.world_size
            with self.wire.synced():
                scores = _evaluate(self.task)
            self.settle()
            if self.job.world_size == ranks:  # None joins before the next batch.
                return scores
        return None

    def _note(self, scores: dict[str, float]) -> float:
        task, run = self.task, self.run
        self.log.evaluation(scores)
        if not all(map(math.isfinite, scores.values())):
            raise thinwire.ThinwireError(
                f"the model has diverged at step {self.progress.step}; lower --lr"
            )
        score, better = scores[task.score], min if task.best == "min" else max
        earlier, run.best = run.best, score if run.best is None else better(run.best, score)
        if (is_best := run.best != earlier) and self.options.keep_going:
            run.best_hosts = [*dict.fromkeys(self.job.gather(socket.gethostname()))]
        if (epoch := self.progress.note_evaluation()) and task.schedule:
            task.schedule.note(score)
        if task.on_evaluation:
            task.on_evaluation(self.progress.step, epoch, score, run.seconds)
        with self.wire.synced():
            self.folder.save_models([*[task.best_file] * is_best, *task.model_files(epoch)])
        return score


def _wrap(model: nn.Module) -> DistributedDataParallel:
    # Training never reads batch-norm statistics, so they are shared only before evaluating.
    is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    settings: dict[str, Any] = {
        "forward_sync_buffers" if is_renamed else "broadcast_buffers": False
    }
    return DistributedDataParallel(model, **settings)


def _mean_over_ranks(losses: list[Tensor]) -> float:
    total = torch.stack(losses).mean()
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


@torch.no_grad()
def _evaluate(task: Task) -> dict[str, float]:
    for buffer in task.model.buffers():
        dist.broadcast(buffer, src=0)
    scores = task.evaluate(task.model.eval())
    task.model.train()
    return scores
