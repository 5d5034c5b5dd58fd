"""Labelled images, whatever format they came in."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
"""Height × width × channels, or a stack of those."""

MAX_BYTES = 2**32
"""The most that one CIFAR or IDX file may unpack to, since each rank holds it in memory."""


@dataclass(frozen=True)
class Split:
    images: Pixels | Sequence[Path]
    labels: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class Images:
    """Either split may be missing: training needs both, and evaluation needs one."""

    train: Split | None
    test: Split | None
    classes: list[str]
    remarks: Sequence[str] = ()


def numbered_classes(*splits: Split | None) -> list[str]:
    return [str(label) for label in range(1 + max(int(s.labels.max()) for s in splits if s))]
