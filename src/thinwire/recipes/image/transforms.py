"""From a stored image to the model's input: size, augmentation and normalisation."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad
from torch.utils.data import Dataset

from thinwire.recipes.image.folders import decode
from thinwire.recipes.image.presets import Augmentation
from thinwire.recipes.image.splits import Split

MAX_SIDE = 4096

_SHIFT = 4
_CENTRE = 224 / 256
_STATISTICS = {
    **dict.fromkeys(("cifar", "whole"), ((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010))),
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
}


@dataclass(frozen=True, kw_only=True)
class View:
    """How a model sees images. It is saved with the weights."""

    style: Literal["cifar", "imagenet", "whole"]
    """`whole` is as `cifar`, but squeezes an image that the others would crop."""
    channels: int
    height: int
    width: int

    def __post_init__(self) -> None:
        sized = all(0 < side <= MAX_SIDE for side in (self.height, self.width))
        if self.style not in _STATISTICS or self.channels not in (1, 3) or not sized:
            raise ValueError(self)

    def normalise(self, images: Tensor) -> Tensor:
        """A batch of bytes to floats, on its own device."""
        statistics = torch.tensor(_STATISTICS[self.style])
        if self.channels == 1:
            statistics = statistics.mean(dim=1, keepdim=True)
        mean, deviation = (255 * statistics[..., None, None]).to(images.device, non_blocking=True)
        return (images - mean) / deviation

    def for_training(
        self, image: Tensor, augment: Collection[Augmentation], random: np.random.Generator
    ) -> Tensor:
        if "patch" in augment:
            image = self._resize(_random_patch(image, random))
        else:
            image = self.for_testing(image)
        if "shift" in augment:
            top, left = random.integers(2 * _SHIFT + 1, size=2)
            image = pad(image, (_SHIFT,) * 4)[:, top : top + self.height, left : left + self.width]
        return image.flip(2) if "mirror" in augment and random.random() < 0.5 else image

    def for_testing(self, image: Tensor) -> Tensor:
        """The largest centred patch of the right proportions; for ImageNet, 7/8 of it."""
        if self.style == "whole":
            return self._resize(image)
        _, height, width = image.shape
        scale = min(height / self.height, width / self.width)
        scale *= _CENTRE if self.style == "imagenet" else 1
        rows, columns = max(round(self.height * scale), 1), max(round(self.width * scale), 1)
        top, left = (height - rows) // 2, (width - columns) // 2
        return self._resize(image[:, top : top + rows, left : left + columns])

    def _resize(self, image: Tensor) -> Tensor:
        if image.shape[1:] != (self.height, self.width):
            size = (self.height, self.width)
            image = interpolate(image[None], size, mode="bilinear", antialias=True)[0]
        if len(image) > self.channels:
            return image.float().mean(dim=0, keepdim=True).round().byte()
        return image.expand(self.channels, -1, -1)


class Samples(Dataset[tuple[Tensor, int]]):
    def __init__(self, split: Split, view: View, augment: Collection[Augmentation] = ()) -> None:
        self._split, self._view, self._augment = split, view, augment
        self.files = split.images  # Where the loader looks for a bad sample's name.

    def __len__(self) -> int:
        return len(self._split)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image, label = stored_image(self._split, index), int(self._split.labels[index])
        if not self._augment:
            return self._view.for_testing(image), label
        # The loader has seeded torch for this sample and epoch.
        random = np.random.default_rng(torch.initial_seed())
        return self._view.for_training(image, self._augment, random), label


def stored_image(split: Split, index: int) -> Tensor:
    """Bytes, as channels × height × width."""
    source = split.images[index]
    pixels = source if isinstance(source, np.ndarray) else decode(source)
    return torch.tensor(pixels).permute(2, 0, 1)


def _random_patch(image: Tensor, random: np.random.Generator) -> Tensor:
    """8% to 100% of the area, with proportions from 3:4 to 4:3."""
    _, height, width = image.shape
    for _ in range(10):
        area = height * width * random.uniform(0.08, 1)
        ratio = math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < rows <= height and 0 < columns <= width:
            top, left = random.integers(height - rows + 1), random.integers(width - columns + 1)
            return image[:, top : top + rows, left : left + columns]
    return image
