"""Every private name that loading needs from torch."""

import functools
from typing import Any

import torch
from torch.utils.data._utils import collate, pin_memory, signal_handling, worker

worker_signals: Any = signal_handling


def pin(batch: Any) -> Any:
    return pin_memory.pin_memory(batch)


def become_worker(number: int, workers: int, seed: int, dataset: Any) -> None:
    """Make `get_worker_info()` answer."""
    worker._worker_info = worker.WorkerInfo(
        id=number, num_workers=workers, seed=seed, dataset=dataset
    )


def collate_in_private_memory() -> None:
    """In a worker, torch would take shared memory itself, and fail when that is full."""
    stack = collate.default_collate_fn_map[torch.Tensor]

    @functools.wraps(stack)
    def stack_in_private_memory(*arguments: Any, **options: Any) -> Any:
        info, worker._worker_info = worker._worker_info, None
        try:
            return stack(*arguments, **options)
        finally:
            worker._worker_info = info

    collate.default_collate_fn_map[torch.Tensor] = stack_in_private_memory
