"""The training loop that all recipes share."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import thinwire
from thinwire.recipes import run_folder
from thinwire.recipes.options import Training
from thinwire.recipes.progress import Display
from thinwire.sync.torch_internals import BUFFER_SYNC_ARGUMENT
from thinwire.terminal import in_bytes
from thinwire.worker.metrics import Metrics

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True, kw_only=True)
class Task:
    """What one rank trains, on what, and how it is judged."""

    recipe: str
    details: Mapping[str, Any]
    """Saved with the weights: what it takes to build the model again."""
    model: nn.Module
    optimizer: torch.optim.Optimizer
    spec: str
    clip: float = 0.0
    """A limit on the gradient's norm. `dgc` takes its own, in the spec."""
    steps: int
    rate: Callable[[int], float]
    """The learning rate, given the number of steps done."""
    batches: Iterator[Iterable[Tensor]]
    loss: Callable[..., Tensor]
    """Takes the model, then the tensors of a batch."""
    evaluate: Callable[[nn.Module], dict[str, float]]
    """Runs on every rank, and gives the same result on each."""
    evaluate_every: int


def fit(job: thinwire.Job, task: Task, options: Training) -> None:
    model = _wrap(task.model)
    scaler = torch.amp.GradScaler(job.device.type, enabled=options.precision == "fp16")
    wire = thinwire.compress(model, task.spec, optimizer=task.optimizer, scaler=scaler)
    torch.manual_seed(options.seed + job.rank)  # Weights are shared by now; dropout must differ.

    with ExitStack() as stack:
        log = _Log(stack, job, task, options, wire) if job.rank == 0 else None
        losses, started = [], time.perf_counter()
        for step in range(1, task.steps + 1):
            for group in task.optimizer.param_groups:
                group["lr"] = task.rate(step - 1)
            losses.append(_train_step(model, task, scaler, options, job.device))
            if log:
                log.display.advance(step)

            evaluating = step % task.evaluate_every == 0 or step == task.steps
            if evaluating or step % options.log_every == 0:
                loss = _mean_over_ranks(losses)
                if log:
                    log.training(step, loss, len(losses), time.perf_counter() - started)
                if not math.isfinite(loss):
                    raise thinwire.ThinwireError(f"the loss is {loss} at step {step}; lower --lr")
                if evaluating:
                    with wire.synced():
                        scores = _evaluate(task)
                        if log:
                            log.evaluation(step, scores)
                losses, started = [], time.perf_counter()
        if log:
            log.finish()


def _wrap(model: nn.Module) -> DistributedDataParallel:
    # Training never reads batch-norm statistics, so they are shared only before evaluating.
    settings: dict[str, Any] = {BUFFER_SYNC_ARGUMENT: False}
    return DistributedDataParallel(model, **settings)


def _train_step(
    model: DistributedDataParallel,
    task: Task,
    scaler: torch.amp.GradScaler,
    options: Training,
    device: torch.device,
) -> Tensor:
    dtype = _DTYPES.get(options.precision)
    total = torch.zeros((), device=device)
    for remaining in reversed(range(options.accumulate)):
        batch = [tensor.to(device, non_blocking=True) for tensor in next(task.batches)]
        with model.no_sync() if remaining else nullcontext():
            with torch.autocast(device.type, dtype, enabled=dtype is not None):
                loss = task.loss(model, *batch) / options.accumulate
            scaler.scale(loss).backward()
        total += loss.detach()
    if task.clip and options.method != "dgc":
        scaler.unscale_(task.optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), task.clip)
    scaler.step(task.optimizer)
    scaler.update()
    task.optimizer.zero_grad()
    return total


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


class _Log:
    """Rank 0's record of the run, on the screen and in the run folder."""

    def __init__(
        self,
        stack: ExitStack,
        job: thinwire.Job,
        task: Task,
        options: Training,
        wire: thinwire.Wire,
    ) -> None:
        self._task, self._wire, self._folder = task, wire, options.run_dir
        self._seconds = 0.0
        stats = wire.stats()
        facts = {"ranks": job.world_size, "compress": stats.spec, "kernels": stats.kernels}
        stack.enter_context(run_folder.claimed(self._folder))
        metrics = Metrics(self._folder, dataclasses.asdict(options) | facts)
        self._metrics = stack.enter_context(closing(metrics))
        self.display = stack.enter_context(closing(Display(task.steps)))
        size = sum(param.numel() for param in task.model.parameters())
        self.display.print(
            f"training {size:,} parameters on {job.world_size} rank{'s' * (job.world_size > 1)} "
            f"({job.device.type}), with {stats.spec} on {stats.kernels} kernels"
        )

    def training(self, step: int, loss: float, steps: int, seconds: float) -> None:
        self._seconds += seconds
        values = {
            "train/loss": loss,
            "train/lr": self._task.rate(step - 1),
            "time/step": seconds / steps,
            "time/training": self._seconds,
            "wire/bytes_sent": self._wire.stats().bytes_sent,
            "wire/ratio": self._wire.stats().ratio,
        }
        self._metrics.record(step, values)
        self.display.show_training(step, values)

    def evaluation(self, step: int, scores: dict[str, float]) -> None:
        self._metrics.record(step, scores)
        self.display.show_evaluation(step, scores)
        if not all(map(math.isfinite, scores.values())):
            raise thinwire.ThinwireError(f"the model has diverged at step {step}; lower --lr")
        run_folder.save_model(self._folder, self._task.model, self._task.recipe, self._task.details)

    def finish(self) -> None:
        stats = self._wire.stats()
        sent = in_bytes(stats.bytes_sent)
        self.display.print(f"trained for {self._seconds:.1f} s, and sent {sent} a rank")
