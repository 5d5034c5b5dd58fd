"""What a task shows and takes, as plain values, so that the trainer needs no simulator."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]

MAX_OBSERVATION_BYTES = 2**24
MAX_ACTIONS = 4096


@dataclass(frozen=True, kw_only=True)
class Spaces:
    """An observation has a `vector` of floats, an `image` of bytes, or both."""

    vector: int
    image: tuple[int, ...]
    """Channels, height and width, or nothing."""
    actions: int
    """Each is from -1 to 1 here, whatever its bounds are in the task."""
    privileged: int = 0
    """Floats that the task gives beside each observation, for training alone."""

    def __post_init__(self) -> None:
        sizes = (self.vector, *self.image, self.actions, self.privileged)
        if not all(type(size) is int and size >= 0 for size in sizes) or len(sizes) not in (3, 6):
            raise ValueError(f"sizes must be whole numbers; got {sizes}")
        if not 4 * self.privileged < self.frame_bytes <= MAX_OBSERVATION_BYTES or 0 in self.image:
            raise ValueError(f"an observation must have from 1 to {MAX_OBSERVATION_BYTES:,} bytes")
        if not 0 < self.actions <= MAX_ACTIONS:
            raise ValueError(f"there must be from 1 to {MAX_ACTIONS:,} actions")

    def __str__(self) -> str:
        parts = {
            f"images of {'x'.join(map(str, self.image))}": self.image,
            f"a vector of {self.vector}": self.vector,
            f"privileged state of {self.privileged}": self.privileged,
        }
        seen = ", ".join(words for words, size in parts.items() if size)
        return f"{seen} and {self.actions} action{'s' * (self.actions > 1)}"

    @classmethod
    def of(cls, data: Any) -> "Spaces":
        return cls(**{**data, "image": tuple(data["image"])})

    @property
    def parts(self) -> dict[str, tuple[tuple[int, ...], Any]]:
        """The shape and type of each part that is kept of a frame."""
        parts = {
            "vector": ((self.vector,), np.float32),
            "image": (self.image, np.uint8),
            "privileged": ((self.privileged,), np.float32),
        }
        return {name: part for name, part in parts.items() if any(part[0])}

    @property
    def frame_bytes(self) -> int:
        return 4 * (self.vector + self.privileged) + math.prod(self.image or [0])

    @property
    def observed(self) -> "Spaces":
        """All that a policy may see."""
        return dataclasses.replace(self, privileged=0)
