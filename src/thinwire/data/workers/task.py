"""What a worker is given to do, and what it says while it does it."""

from collections.abc import Mapping, MutableSequence
from dataclasses import dataclass, field
from typing import Any, Protocol

STARTING = -1
"""In place of a ticket: the worker has not yet taken its first task."""
BETWEEN = -1
"""In place of a position: it is at no item."""

TICKET, POSITION = 0, 1
"""The cells of the memory in which a worker says where it is. They outlive its crash."""


@dataclass(frozen=True)
class Death:
    how: str
    stack: str


@dataclass
class Progress:
    """Before each item of a task, the work sets `cells[POSITION]`. It leaves out the `deadly`."""

    cells: MutableSequence[int] | memoryview = field(default_factory=lambda: [STARTING, BETWEEN])
    deadly: Mapping[int, Death] = field(default_factory=dict)


class Work(Protocol):
    @property
    def parts(self) -> Mapping[str, Any]:
        """The user's objects that it carries, under the names that errors should use."""

    def begin(self, worker: int, workers: int) -> None:
        """Runs once in each new worker."""

    def __call__(self, task: Any, progress: Progress, /) -> Any: ...
