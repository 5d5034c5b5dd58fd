"""Say that this thread waits for other ranks, so that a hang is blamed on them. No torch here."""

from _thread import get_ident
from collections.abc import Iterator
from contextlib import contextmanager

waits: dict[int, tuple[str, bool]] = {}
"""By thread, for the heartbeat to read."""


@contextmanager
def waiting_for_ranks(where: str, *, moves_data: bool = False) -> Iterator[None]:
    """A report says "waiting in `where`". Without `moves_data`, traffic is taken for polling."""
    outer = waits.get(get_ident())
    waits[get_ident()] = outer or (where, moves_data)
    try:
        yield
    finally:
        if not outer:
            del waits[get_ident()]
