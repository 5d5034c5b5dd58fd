"""An episode, its name, and the checks that it passes before the trainer believes it."""

import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from thinwire.recipes.documents import brief
from thinwire.recipes.robot.packets import Malformed, pack, unpack
from thinwire.recipes.robot.spaces import Arrays, Spaces

MAX_BYTES = 2**28


class EpisodeName(NamedTuple):
    """A sampler draws its own name at each start, and counts its episodes from 0."""

    sampler: str
    number: int

    def __str__(self) -> str:
        return f"{self.sampler}-{self.number}"

    @classmethod
    def parse(cls, text: str) -> "EpisodeName | None":
        match = re.fullmatch(r"([0-9a-f]{16})-(0|[1-9][0-9]{0,17})", text)
        return cls(match[1], int(match[2])) if match else None


@dataclass(frozen=True, kw_only=True)
class Episode:
    observations: Arrays
    """One more than there are actions."""
    actions: NDArray[np.float32]
    rewards: NDArray[np.float32]
    is_terminal: bool
    """If not, it was only cut off, and what would have followed still counts."""
    success: bool | None = None
    noise: float = 0.0

    def __len__(self) -> int:
        return len(self.rewards)

    @property
    def total_reward(self) -> float:
        return float(self.rewards.sum(dtype=np.float64))

    def pack(self, run: str) -> bytes:
        facts = {"is_terminal": self.is_terminal, "success": self.success, "noise": self.noise}
        arrays = {**self.observations, "actions": self.actions, "rewards": self.rewards}
        return pack({"run": run, **facts}, arrays)


def read_episode(packet: bytes, run: str, spaces: Spaces) -> Episode | None:
    """None if it is left over from another run."""
    header, arrays = unpack(packet)
    kinds = {"run": str, "is_terminal": bool, "success": bool | None, "noise": float}
    for key, kind in kinds.items():
        if not isinstance(header.get(key, ...), kind):
            raise Malformed(f"its {key} is {brief(header.get(key))}")
    if header["run"] != run:
        return None
    steps = np.size(arrays.get("rewards", ()))
    expected = {
        "rewards": ((max(steps, 1),), np.float32),
        "actions": ((steps, spaces.actions), np.float32),
        **{name: ((steps + 1, *shape), kind) for name, (shape, kind) in spaces.parts.items()},
    }
    for name, (shape, kind) in expected.items():
        if (array := arrays.get(name)) is None:
            raise Malformed(f"it has no {name}")
        if (array.shape, array.dtype) != (shape, kind):
            raise Malformed(
                f"its {name} should be {np.dtype(kind)} of shape {shape}, and not {array.dtype} of "
                f"shape {array.shape}"
            )
        if kind is np.float32 and not (finite := np.isfinite(array)).all():
            raise Malformed(f"its {name} at step {np.argwhere(~finite)[0, 0]} is not finite")
    if np.abs(arrays["actions"]).max() > 1:
        raise Malformed("its actions are not from -1 to 1")
    return Episode(
        observations={name: arrays[name] for name in spaces.parts},
        actions=arrays["actions"],
        rewards=arrays["rewards"],
        **{key: header[key] for key in kinds if key != "run"},
    )
