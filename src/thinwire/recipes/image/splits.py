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
MAX_PIXELS = 2**26
"""In one image, which may take 20 bytes for each as it is decoded."""


@dataclass(frozen=True)
class Split:
    images: Pixels | Sequence[Path]
    labels: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def sources(self) -> list[object]:
        """As the parts of a fingerprint."""
        images = [self.images] if isinstance(self.images, np.ndarray) else self.images
        return [self.labels, *images]


@dataclass(frozen=True)
class Images:
    """Either split may be missing: training needs both, and evaluation needs one."""

    train: Split | None
    test: Split | None
    classes: list[str]
    remarks: Sequence[str] = ()
    is_cifar: bool = False
    """Whether it is the published data, whose classes are known to bear its augmentation."""


def numbered_classes(*splits: Split | None) -> list[str]:
    return [str(label) for label in range(1 + max(int(s.labels.max()) for s in splits if s))]
