"""A split as a dataset."""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from thinwire.recipes.image.presets import Augmentation
from thinwire.recipes.image.splits import Split
from thinwire.recipes.image.transforms import View, stored_image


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
