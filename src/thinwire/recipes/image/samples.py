"""A split as a dataset."""

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from thinwire.recipes.image.pixels import View, stored_image
from thinwire.recipes.image.splits import Split


class Samples(Dataset[tuple[Tensor, int]]):
    def __init__(self, split: Split, view: View, *, augmented: bool) -> None:
        self._split, self._view, self._augmented = split, view, augmented
        self.files = split.images  # Where the loader looks for a bad sample's name.

    def __len__(self) -> int:
        return len(self._split)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image, label = stored_image(self._split, index), int(self._split.labels[index])
        if not self._augmented:
            return self._view.for_testing(image), label
        # The loader has seeded torch for this sample and epoch.
        return self._view.for_training(image, np.random.default_rng(torch.initial_seed())), label
