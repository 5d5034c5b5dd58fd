"""A ring of transitions in memory-mapped files, which holds each frame once and survives a kill."""

import dataclasses
import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thinwire import ThinwireError
from thinwire.console import in_bytes, say
from thinwire.recipes.documents import read_record, write_record
from thinwire.recipes.files import writing_in
from thinwire.recipes.robot.episodes import Episode, EpisodeName
from thinwire.recipes.robot.spaces import Arrays, Spaces

FORMAT = 2
_REMEMBERED = 1024
_INDEX, _SLOTS = "index.json", "slots.bin"

Places = NDArray[np.int64]
"""Of slots, counted from the run's start."""


@dataclass(frozen=True, kw_only=True)
class Index:
    """Slots are counted from the run's start. Those from `first` to `end` are in the ring."""

    run: str
    task: str
    spaces: Spaces
    capacity: int
    first: int = 0
    end: int = 0
    episodes: int = 0
    transitions: int = 0
    latest: dict[str, int] = field(default_factory=dict)
    """Each sampler's last episode here, which it sends again if it has had no answer."""
    recent: list[str] = field(default_factory=list)
    """The last episodes' names, which the store may give again if it has missed their removal."""


class Batch(NamedTuple):
    before: Arrays
    actions: NDArray[np.float32]
    returns: NDArray[np.float32]
    discounts: NDArray[np.float32]
    """The weight of the value of `after`."""
    after: Arrays


def read_index(folder: Path) -> Index | None:
    def build(spaces: Any, **fields: Any) -> Index:
        return Index(spaces=Spaces.of(spaces), **fields)

    if_damaged = f"is damaged; delete {folder} to go on without it"
    return read_record(folder / _INDEX, FORMAT, build, if_damaged)


class Replay:
    """One process adds to it. Others on its machine may read, and `refresh` to see what is new."""

    def __init__(self, folder: Path, index: Index) -> None:
        self._folder, self.index, self._layout = folder, index, _layout_of(index.spaces)
        path = folder / _SLOTS
        if not path.exists() or path.stat().st_size != index.capacity * self._layout.itemsize:
            raise ThinwireError(f"{path} is missing or cut short; delete {folder} to go on")
        self._slots = np.asarray(np.memmap(path, self._layout, "r"))

    @classmethod
    def create(cls, folder: Path, index: Index) -> "Replay":
        folder.mkdir(parents=True, exist_ok=True)
        size = index.capacity * _layout_of(index.spaces).itemsize
        if size > (free := shutil.disk_usage(folder).free):
            say(
                f"the replay buffer will grow to {in_bytes(size)}, and {folder} has "
                f"{in_bytes(free)} free. Before it is full, start again with a lower --buffer-size",
                "warning",
            )
        with writing_in(folder):
            with (folder / _SLOTS).open("wb") as file:
                file.truncate(size)  # It takes no room until it is written.
            write_record(folder / _INDEX, FORMAT, index)
        return cls(folder, index)

    def refresh(self) -> None:
        self.index = read_index(self._folder) or self.index

    def has(self, name: EpisodeName) -> bool:
        return name.number == self.index.latest.get(name.sampler) or str(name) in self.index.recent

    def add(self, episodes: Mapping[EpisodeName, Episode]) -> None:
        """When it returns they are on the disk. After a kill, all of them are or none."""
        index, steps = self.index, sum(map(len, episodes.values()))
        slots = np.concatenate([self._slots_of(episode) for episode in episodes.values()])
        end, slots = index.end + len(slots), slots[-index.capacity :]
        try:
            if (first := end - index.capacity) > index.first:
                self._commit(first=min(first, index.end))  # What is written over must not count.
            self._write(slots, (end - len(slots)) % index.capacity)
            self._commit(
                first=max(first, index.first),
                end=end,
                episodes=index.episodes + len(episodes),
                transitions=index.transitions + steps,
                latest=index.latest | dict(sorted(episodes)),
                recent=[*index.recent[-_REMEMBERED:], *map(str, episodes)],
            )
        except OSError as error:
            raise ThinwireError(
                f"cannot add to the replay buffer in {self._folder}: {error.strerror}. Nothing is "
                "lost: make room, and run the same command"
            ) from None

    def draw(self, count: int, rng: np.random.Generator) -> Places:
        """Where transitions start, which they do not at an episode's last frame."""
        places, wanting = np.empty(count, np.int64), np.arange(count)
        while len(wanting):
            places[wanting] = rng.integers(self.index.first, self.index.end, len(wanting))
            wanting = wanting[self._read("left", places[wanting]) == 0]
        return places

    def sample(
        self,
        count: int,
        n_step: int,
        gamma: float,
        rng: np.random.Generator,
        look: Callable[[Places], Arrays] | None = None,
    ) -> Batch:
        """`look` gives what is seen at some places: by default, single observations."""
        places, look = self.draw(count, rng), look or self.observations
        steps, ahead = np.minimum(self._read("left", places), n_step), np.arange(n_step)
        # Never past the episode: on a full tmpfs, even reading an unwritten page is a crash.
        rewards = self._read("reward", places[:, None] + np.minimum(ahead, steps[:, None]))
        return Batch(
            look(places),
            self._read("action", places),
            ((rewards * (ahead < steps[:, None])) @ gamma**ahead).astype(np.float32),
            (gamma**steps * ~self._read("is_terminal", places + steps)).astype(np.float32),
            look(places + steps),
        )

    def observations(self, places: Places, history_len: int = 1) -> Arrays:
        """Each joined to those before it, oldest first, with zeros before its episode's start."""
        back = np.arange(history_len)[::-1]
        wanted = places[:, None] - back
        earlier = np.maximum(wanted, self.index.first)
        ends = (self._read("left", earlier) == 0) & (back > 0)
        is_absent = np.logical_or.accumulate(ends[:, ::-1], axis=1)[:, ::-1]
        is_absent |= wanted < self.index.first
        stacks = {}
        for name, (shape, _) in self.index.spaces.observed.parts.items():
            frames = self._read(name, earlier)
            frames[is_absent] = 0
            stacks[name] = frames.reshape(len(places), -1, *shape[1:])
        return stacks

    def states(self, places: Places) -> NDArray[np.float32]:
        """The observation's vector, if it has one, and then the privileged floats."""
        names = [name for name in self.index.spaces.parts if name != "image"]
        return np.concatenate([self._read(name, places) for name in names], axis=1)

    @property
    def is_empty(self) -> bool:
        return self.index.end - self.index.first < 2

    def _read(self, name: str, places: Places) -> NDArray[Any]:
        return self._slots[name][places % self.index.capacity]

    def _slots_of(self, episode: Episode) -> NDArray[Any]:
        slots = np.zeros(len(episode) + 1, self._layout)
        for name, part in episode.observations.items():
            slots[name] = part
        slots["action"][:-1], slots["reward"][:-1] = episode.actions, episode.rewards
        slots["left"], slots["is_terminal"][-1] = np.arange(len(slots))[::-1], episode.is_terminal
        return slots

    def _write(self, slots: NDArray[Any], place: int) -> None:
        """Not through the map, where a full disk would be a crash without a reason."""
        with (self._folder / _SLOTS).open("r+b") as file:
            fitting = self.index.capacity - place
            for start, part in ((place, slots[:fitting]), (0, slots[fitting:])):
                file.seek(start * self._layout.itemsize)
                file.write(part.view(np.uint8).data)
            file.flush()
            os.fsync(file.fileno())

    def _commit(self, **changes: Any) -> None:
        index = dataclasses.replace(self.index, **changes)
        write_record(self._folder / _INDEX, FORMAT, index)
        self.index = index


def _layout_of(spaces: Spaces) -> np.dtype[Any]:
    """A slot has an observation, what was done then, and how many steps its episode has `left`."""
    step = [("action", "<f4", (spaces.actions,)), ("reward", "<f4"), ("left", "<i4")]
    parts = [(name, kind, shape) for name, (shape, kind) in spaces.parts.items()]
    return np.dtype([*step, *parts, ("is_terminal", "?")], align=True)
