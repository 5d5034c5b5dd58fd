"""A dataset with an example for each event."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from thinwire import ThinwireError
from thinwire.recipes.caption.corpus import Video
from thinwire.recipes.caption.model import Example
from thinwire.recipes.caption.shape import Shape
from thinwire.recipes.caption.vocabulary import Vocabulary


class Examples(Dataset[Example]):
    def __init__(
        self,
        videos: Sequence[Video],
        matches: Sequence[dict[str, NDArray[Any]]],
        vocabulary: Vocabulary,
        shape: Shape,
        *,
        anchors_each: int,
        is_fixed: bool,
    ) -> None:
        self._videos, self._matches, self._vocabulary = videos, matches, vocabulary
        self._shape, self._anchors_each, self._is_fixed = shape, anchors_each, is_fixed
        self._events = [(at, n) for at, each in enumerate(videos) for n in range(len(each.events))]

    def __len__(self) -> int:
        return len(self._events)

    @property
    def sources(self) -> list[Any]:
        """All that the examples are made from, as the parts of a fingerprint."""
        facts = [(video.seconds_per_row, video.events) for video in self._videos]
        return [facts, *(file for video in self._videos for file in video.files)]

    def __getitem__(self, index: int) -> Example:
        number, event = self._events[index]
        video, match = self._videos[number], self._matches[number]
        # The loader has seeded torch for this sample and epoch.
        rng = np.random.default_rng(index if self._is_fixed else torch.initial_seed())
        fitting = match["positives"][match["positives"][:, 0] == event]
        window = rng.choice(fitting[:, 1])
        positives = fitting[fitting[:, 1] == window, 2]
        negatives = np.flatnonzero(np.unpackbits(match["negatives"][window]))
        start = int(match["starts"][window])
        try:
            features = video.window(start, self._shape.slide_window_size)
        except ThinwireError as error:
            raise ThinwireError(f"video {video.name}: {error}") from None
        words = self._vocabulary.encode(video.events[event].sentence, self._shape.max_sentence_len)
        return Example(
            features,
            torch.tensor(video.segments()[event], dtype=torch.float32) - start,
            self._drawn(positives, rng),
            self._drawn(negatives if len(negatives) else np.array([-1]), rng),
            torch.tensor(words),
        )

    def _drawn(self, anchors: NDArray[Any], rng: np.random.Generator) -> torch.Tensor:
        """Some come twice only if there are too few."""
        return torch.from_numpy(np.resize(rng.permutation(anchors), self._anchors_each)).long()
