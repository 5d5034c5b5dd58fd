"""Time `thinwire.DataLoader` beside torch's, on a folder of images."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data
from tyro.conf import Positional, arg

import thinwire
from thinwire.bench.benchmarks.base import Benchmark
from thinwire.recipes.image.folders import every_image
from thinwire.recipes.options import require_positive
from thinwire.terminal import say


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


@dataclass(frozen=True, kw_only=True)
class Loader(Benchmark):
    """Time epochs of thinwire's DataLoader and of torch's, over a folder of images."""

    folder: Positional[Path]
    """Images, in any layout."""
    workers: tuple[int, ...] = (0, 1, 2)
    """The numbers of workers to try."""
    batch_size: int = 128
    """Images in a batch."""
    image_size: Annotated[int | None, arg(metavar="INT")] = None
    """The side to bring images to. By default they keep their size, and must share one."""
    rounds: int = 10
    """Timed epochs of each."""

    COLUMNS = ("workers", "torch's images a second", "thinwire's", "ratio")

    def run(self) -> list[LoadingResult]:
        require_positive(self, "batch_size", "image_size", "rounds")
        dataset = _Images(every_image(self.folder)[0].files, self.image_size)
        say(f"timing {self.rounds} epochs of {len(dataset):,} images")
        torch.set_num_threads(1)  # As in a worker, and in a rank that shares its machine.
        return [self._time(dataset, workers) for workers in self.workers]

    def _time(self, dataset: _Images, workers: int) -> LoadingResult:
        """Whole epochs, with the starting and stopping of workers, taking turns at going first."""
        ours: data.DataLoader[Any] = thinwire.DataLoader(
            dataset, self.batch_size, shuffle=True, num_workers=workers, seed=0
        )
        theirs = data.DataLoader(dataset, self.batch_size, shuffle=True, num_workers=workers)
        _rate(ours)  # It fills the page cache, and names any bad file.
        pairs = [
            (_rate(theirs), _rate(ours)) if turn % 2 else (_rate(ours), _rate(theirs))[::-1]
            for turn in range(self.rounds)
        ]
        torch_rate, own_rate = map(statistics.median, zip(*pairs, strict=True))
        ratio = statistics.median(own / stock for stock, own in pairs)
        return LoadingResult(workers, torch_rate, own_rate, ratio)

    def row(self, result: LoadingResult) -> list[str]:
        rates = f"{result.torch_rate:,.0f}", f"{result.thinwire_rate:,.0f}"
        return [str(result.workers), *rates, f"{result.ratio:.1%}"]


def _rate(loader: data.DataLoader[Any]) -> float:
    started, count = time.perf_counter(), 0
    for images, _ in loader:
        images.sum()  # Shared memory costs nothing until it is read.
        count += len(images)
    return count / (time.perf_counter() - started)
