"""What ranks ask for by name, and when their requests add up to one collective."""

import dataclasses
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from thinwire.diagnose.finding import name_ranks

Kind = Literal["allreduce", "allgather", "broadcast", "alltoall", "barrier", "step"]


@dataclass(frozen=True)
class Request:
    """One rank's description of a collective. It travels as JSON."""

    kind: Kind
    name: str
    dtype: str = ""
    shape: list[int] = field(default_factory=list)
    op: str = ""
    root: int = 0
    splits: list[int] = field(default_factory=list)
    awaits_joined: bool = False
    """Whether a rank that has joined makes this request too, in place of giving zeros."""


@dataclass(frozen=True)
class Match:
    """Each rank's request, or None for one that has joined."""

    requests: Sequence[Request | None]

    @property
    def first(self) -> Request:
        return next(request for request in self.requests if request)

    @property
    def problem(self) -> str | None:
        """Why the collective cannot run. Every rank comes to the same answer."""
        first = self.first
        ragged = first.kind in ("allgather", "alltoall")
        aspects: dict[str, Callable[[Request], object]] = {
            "operation": lambda request: request.kind,
            "dtype": lambda request: request.dtype,
            "shape after the first dimension" if ragged else "shape": (
                lambda request: request.shape[1:] if ragged else request.shape
            ),
            "op": lambda request: request.op,
            "root_rank": lambda request: request.root,
        }
        for aspect, read in aspects.items():
            values = {rank: str(read(each)) for rank, each in enumerate(self.requests) if each}
            if len(set(values.values())) > 1:
                return f"ranks disagree on the {aspect} of {first.name!r}:\n{by_rank(values)}"
        if first.kind == "broadcast" and not self.requests[first.root]:
            return f"rank {first.root} cannot broadcast {first.name!r}, since it is in hvd.join()"
        return None


class Ledger:
    """Every rank keeps one, and enters the same requests in it, so all find the same matches."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._open: dict[str, list[deque[Request]]] = {}
        self.joined: dict[int, int] = {}
        """Ranks that have, each with its place in the order of joining."""

    def enter(self, rank: int, requests: Iterable[Request]) -> None:
        for request in requests:
            if request.name not in self._open:
                self._open[request.name] = [deque() for _ in range(self._size)]
            self._open[request.name][rank].append(request)

    def take_matches(self) -> list[Match]:
        matches = []
        for name, queues in list(self._open.items()):
            while any(queues) and self._is_complete(queues):
                matches.append(Match([queue.popleft() if queue else None for queue in queues]))
            if not any(queues):
                del self._open[name]
        return matches

    def has_an_idle_rank(self) -> bool:
        """Whether some rank expects nothing from the others."""
        asking = {rank for each in self._open.values() for rank, queue in enumerate(each) if queue}
        return len(asking.union(self.joined)) < self._size

    def _is_complete(self, queues: list[deque[Request]]) -> bool:
        awaits_joined = any(queue[0].awaits_joined for queue in queues if queue)
        excused = () if awaits_joined else self.joined
        return all(queue or rank in excused for rank, queue in enumerate(queues))


def as_data(request: Request) -> list[object]:
    return [getattr(request, each.name) for each in dataclasses.fields(request)]


def by_rank(values: dict[int, str]) -> str:
    """A line for each value, with the ranks that gave it."""
    ranks = defaultdict(list)
    for rank, value in values.items():
        ranks[value].append(rank)
    return "\n".join(f"  {name_ranks(each)}: {value}" for value, each in ranks.items())
