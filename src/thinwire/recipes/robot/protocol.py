"""What a trainer and its samplers tell each other through the store, besides episodes."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from thinwire.recipes.robot.options import Environment
from thinwire.recipes.robot.packets import Malformed, pack, unpack
from thinwire.recipes.robot.spaces import Spaces
from thinwire.recipes.robot.stores.store import Store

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
