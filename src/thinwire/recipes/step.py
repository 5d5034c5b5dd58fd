"""One optimizer step."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from thinwire.recipes.options import Training
from thinwire.recipes.task import Piece, Task

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def train_step(
    model: DistributedDataParallel,
    task: Task,
    loaded: Any,
    scaler: torch.amp.GradScaler,
    options: Training,
    device: torch.device,
) -> Tensor:
    dtype = _DTYPES.get(options.precision)
    total = torch.zeros((), device=device)
    for piece in task.pieces(loaded) if task.pieces else _split(task, loaded, options.accumulate):
        batch = [tensor.to(device, non_blocking=True) for tensor in piece.parts]
        with nullcontext() if piece.is_last else model.no_sync():
            with torch.autocast(device.type, dtype, enabled=dtype is not None):
                loss = task.loss(model, *batch) / piece.divisor
            scaler.scale(loss).backward()
        total += loss.detach()
    if task.clip and not options.uses_dgc:
        scaler.unscale_(task.optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), task.clip)
    scaler.step(task.optimizer)
    scaler.update()
    task.optimizer.zero_grad()
    # In the mean over ranks that is logged, each then counts by its samples.
    return total * (len(loaded[0]) / (task.loader.batch_size or 1)) if options.balance else total


def _split(task: Task, loaded: Any, count: int) -> Iterator[Piece]:
    # Under --balance, a small share must still leave batch norm two samples in each piece.
    fewest = min(2, (task.loader.batch_size or count) // count)
    count = max(min(count, len(loaded[0]) // fewest), 1)
    pieces = zip(*(tensor.tensor_split(count) for tensor in loaded), strict=True)
    for number, parts in enumerate(pieces, 1):
        yield Piece(parts, len(loaded[0]) / len(parts[0]), is_last=number == count)
