"""Loaders over a recipe's files."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.utils.data import Dataset

import thinwire

T = TypeVar("T")

SECONDS_FOR_A_SAMPLE = 60


def loader_of(
    samples: Dataset[T], size: int, device: torch.device, workers: int, **options: Any
) -> thinwire.DataLoader[T]:
    return thinwire.DataLoader(
        samples,
        size,
        num_workers=workers,
        persistent_workers=workers > 0,
        timeout=SECONDS_FOR_A_SAMPLE if workers else 0,
        pin_memory=device.type == "cuda",
        **{"seed": 0, **options},  # Held-out data are the same for every run.
    )


def steps_done_by(loader: thinwire.DataLoader[Any], per_step: int) -> Callable[[int], int]:
    """A task's `steps_done`, for a loader that drops each epoch's last, short step."""

    def steps_done(_: int) -> int:
        position = loader.state_dict()
        left = position["samples"] - sum(position["done"].values())
        return (loader.epoch + 1) * (position["samples"] // per_step) - max(left, 0) // per_step

    return steps_done
