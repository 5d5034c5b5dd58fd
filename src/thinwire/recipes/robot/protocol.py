"""What a trainer and its samplers tell each other through the store, besides episodes."""

import dataclasses
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from thinwire import ThinwireError
from thinwire.recipes.robot.environment import Environment
from thinwire.recipes.robot.packets import Malformed, pack, unpack
from thinwire.recipes.robot.spaces import Arrays, Spaces
from thinwire.recipes.robot.stores.store import Store, Unreachable

STATUS, SPACES, WEIGHTS = "status", "spaces", "weights"


@dataclass(frozen=True, kw_only=True)
class Status:
    run: str
    """Drawn with the buffer. Episodes carry it, so that a new run takes none of an earlier one."""
    trainer: str
    """Drawn at each start."""
    environment: Environment
    queue_size: int
    weights: int = -1
    """The updates behind the latest weights. Until there are any, samplers act at random."""
    has_finished: bool = False


@contextmanager
def reading(store: Store, note: str) -> Iterator[None]:
    try:
        yield
    except (LookupError, OverflowError, TypeError, ValueError) as error:
        reason = error if isinstance(error, Malformed) else repr(error)
        raise Malformed(f"the {note} in {store} cannot be read: {reason}") from None


def write_status(store: Store, status: Status) -> None:
    store.write(STATUS, pack(dataclasses.asdict(status)))


def read_status(store: Store) -> Status | None:
    if (packet := store.read(STATUS)) is None:
        return None
    with reading(store, STATUS):
        data = unpack(packet)[0]
        return Status(
            run=str(data["run"]),
            trainer=str(data["trainer"]),
            environment=Environment.of(data["environment"]),
            queue_size=int(data["queue_size"]),
            weights=int(data["weights"]),
            has_finished=bool(data["has_finished"]),
        )


def write_spaces(store: Store, trainer: str, spaces: Spaces) -> None:
    store.write(SPACES, pack({"trainer": trainer, "spaces": dataclasses.asdict(spaces)}))


def read_spaces(store: Store, trainer: str) -> Spaces | None:
    """Those that a sampler has found for this trainer's task."""
    if (packet := store.read(SPACES)) is None:
        return None
    with reading(store, SPACES):
        data = unpack(packet)[0]
        return Spaces.of(data["spaces"]) if data["trainer"] == trainer else None


class Publisher:
    """Rank 0 keeps the status and the weights in the store up to date."""

    def __init__(self, store: Store, run: str, environment: Environment, queue_size: int) -> None:
        self._store, self._weights = store, b""
        self._status = Status(
            run=run, trainer=os.urandom(8).hex(), environment=environment, queue_size=queue_size
        )
        self._posted: Status | None = None
        self._earlier: set[str] = set()

    def spaces(self) -> Spaces | None:
        with suppress(Malformed, Unreachable):
            return read_spaces(self._store, self._status.trainer)
        return None

    def offer(self, weights: Arrays, updates: int, header: dict[str, Any]) -> None:
        """For the next `post`."""
        self._weights = pack(header, weights)
        self._status = dataclasses.replace(self._status, weights=updates)

    def finish(self) -> None:
        self._status = dataclasses.replace(self._status, has_finished=True)

    def post(self) -> None:
        """Whatever the store lacks, since it may have lost what it had."""
        try:
            found = read_status(self._store)
        except Malformed:
            found = None
        if found and not self._posted:
            self._earlier.add(found.trainer)
        if found and found.trainer not in (self._status.trainer, *self._earlier):
            raise ThinwireError(
                f"another trainer has started on {self._store}. To run both, give each a --prefix"
            )
        if found != self._status:
            if self._weights:
                self._store.write(WEIGHTS, self._weights)
            write_status(self._store, self._status)
            self._posted = self._status
