"""How far a loader has come, and the format in which that is saved."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from thinwire.errors import UsageError, warn

FORMAT = 1


@dataclass(frozen=True)
class Position:
    epoch: int = 0
    done: Mapping[str, int] = field(default_factory=dict)
    """Items taken from each sequence that is being read, by a digest of how that begins."""
    ended: bool = False
    """Whether the last batch has been given, though the loop over it may not have finished."""
    private_to: int = 0
    """The number of ranks, if each reads a sequence of its own. Otherwise 0."""

    def rewound(self, reason: str) -> "Position":
        if self.done and not self.ended:
            warn(f"{reason}, so epoch {self.epoch} starts again from its first batch.")
            return Position(self.epoch)
        return self


class Step(NamedTuple):
    batch: Any
    position: Position
    """Where the loader stands once this batch is given."""


def position_in(state: Any) -> Position:
    if not isinstance(state, Mapping) or "format" not in state:
        raise UsageError("this is not the result of a thinwire.DataLoader's state_dict()")
    if state["format"] != FORMAT:
        raise UsageError(
            f"the loader's state has format {state['format']!r}, and this thinwire reads format "
            f"{FORMAT}; upgrade thinwire"
        )
    names = [each.name for each in dataclasses.fields(Position)]
    if missing := [name for name in (*names, "seed", "samples", "bad") if name not in state]:
        raise UsageError(f"the loader's state is incomplete: it lacks {', '.join(missing)}")
    return Position(**{name: state[name] for name in names})
