"""Time `thinwire.DataLoader` beside torch's, on a folder of images."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

import thinwire


@dataclass(frozen=True)
class LoadingResult:
    workers: int
    torch_rate: float
    thinwire_rate: float
    """Images a second."""
    ratio: float
    """The median over rounds, each of which times both."""


class _Images(data.Dataset[tuple[Tensor, int]]):
    """What torchvision's ImageFolder does with ToTensor and a mirror: as little as is usual."""

    def __init__(self, files: Sequence[Path], side: int | None) -> None:
        self._files, self._side = list(map(str, files)), side

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        from PIL import Image

        with Image.open(self._files[index]) as file:
            image = file.convert("RGB")
        if self._side:
            image = image.resize((self._side, self._side))
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1).float() / 255
        return pixels.flip(2) if torch.rand(1) < 0.5 else pixels, index


def time_loading(
    files: Sequence[Path], workers: int, batch_size: int, side: int | None, rounds: int
) -> LoadingResult:
    """Whole epochs, with the starting and stopping of workers, taking turns at going first."""
    dataset = _Images(files, side)
    ours: data.DataLoader[Any] = thinwire.DataLoader(
        dataset, batch_size, shuffle=True, num_workers=workers, seed=0
    )
    theirs = data.DataLoader(dataset, batch_size, shuffle=True, num_workers=workers)
    _rate(ours)  # It fills the page cache, and names any bad file.
    pairs = [
        (_rate(theirs), _rate(ours)) if turn % 2 else (_rate(ours), _rate(theirs))[::-1]
        for turn in range(rounds)
    ]
    torch_rate, own_rate = map(statistics.median, zip(*pairs, strict=True))
    ratio = statistics.median(own / stock for stock, own in pairs)
    return LoadingResult(workers, torch_rate, own_rate, ratio)


def _rate(loader: data.DataLoader[Any]) -> float:
    started, count = time.perf_counter(), 0
    for images, _ in loader:
        images.sum()  # Shared memory costs nothing until it is read.
        count += len(images)
    return count / (time.perf_counter() - started)
