"""What both databases offer. Every call may be repeated, since its answer may have been lost."""

from collections.abc import Sequence
from typing import Protocol

from thinwire import ThinwireError


class Unreachable(ThinwireError):
    """It may pass."""


class Store(Protocol):
    def offer(self, name: str, episode: bytes, limit: int) -> bool:
        """Whether the queue now holds it. It does not if `limit` others are waiting."""

    def waiting(self) -> list[str]: ...

    def episode(self, name: str) -> bytes | None: ...

    def remove(self, names: Sequence[str]) -> None: ...

    def write(self, note: str, content: bytes) -> None: ...

    def read(self, note: str) -> bytes | None: ...

    def risks(self) -> list[str]:
        """What the user should know about how safe episodes are in it."""

    def close(self) -> None: ...
