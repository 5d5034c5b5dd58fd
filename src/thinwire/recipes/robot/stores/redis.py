"""A store on a Redis server, for processes on several machines."""

import os
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from thinwire import ThinwireError, UsageError
from thinwire.recipes.extras import from_extra
from thinwire.recipes.robot.stores.address import PASSWORD_VARIABLE
from thinwire.recipes.robot.stores.store import Unreachable

_CONNECT_SECONDS, _ANSWER_SECONDS = 2, 4
_PIECE_BYTES = 2**16
_OFFER = """
if redis.call('HLEN', KEYS[1]) - redis.call('HEXISTS', KEYS[1], ARGV[1]) >= tonumber(ARGV[3]) then
    return 0
end
redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
return 1
"""


class RedisStore:
    def __init__(self, url: str, prefix: str) -> None:
        self._redis, self._place = from_extra("robot", "redis"), urlsplit(url)
        self._episodes, self._notes = (f"thinwire:{prefix}:{key}" for key in ("episodes", "notes"))
        try:
            self._client = self._redis.Redis.from_url(
                url,
                password=os.environ.get(PASSWORD_VARIABLE) or None,
                socket_connect_timeout=_CONNECT_SECONDS,
                socket_timeout=_ANSWER_SECONDS,
                retry=from_extra("robot", "redis.retry").Retry(self._redis.backoff.NoBackoff(), 0),
            )
        except (TypeError, ValueError) as error:
            raise UsageError(f"--db cannot be used: {error}") from None
        pool = self._client.connection_pool
        pool.connection_class = _sending_in_pieces(pool.connection_class)

    def __str__(self) -> str:
        return f"Redis at {self._place.hostname}:{self._place.port or 6379}"

    def offer(self, name: str, episode: bytes, limit: int) -> bool:
        # Asking first spares a slow link the episodes that would be refused.
        if len(set(self.waiting()) - {name}) >= limit:
            return False
        return bool(self._call("EVAL", _OFFER, 1, self._episodes, name, episode, limit))

    def waiting(self) -> list[str]:
        return [os.fsdecode(name) for name in self._call("HKEYS", self._episodes)]

    def episode(self, name: str) -> bytes | None:
        return self._call("HGET", self._episodes, os.fsencode(name))

    def remove(self, names: Sequence[str]) -> None:
        if names:
            self._call("HDEL", self._episodes, *map(os.fsencode, names))

    def write(self, note: str, content: bytes) -> None:
        self._call("HSET", self._notes, note, content)

    def read(self, note: str) -> bytes | None:
        return self._call("HGET", self._notes, note)

    def risks(self) -> list[str]:
        self.waiting()
        try:
            is_durable = self._call("INFO", "persistence").get("aof_enabled", True)
        except Unreachable:
            raise
        except ThinwireError:  # A hosted server may not say.
            return []
        advice = "Start it with --appendonly yes --appendfsync always"
        return [] if is_durable else [f"{self} loses waiting episodes if it restarts. {advice}"]

    def close(self) -> None:
        self._client.close()

    def _call(self, *command: object) -> Any:
        errors = self._redis.exceptions
        try:
            return self._client.execute_command(*command)
        except errors.AuthenticationError:
            raise UsageError(
                f"{self} refuses the password, or wants one. Give it in --db or {PASSWORD_VARIABLE}"
            ) from None
        except errors.OutOfMemoryError:
            raise Unreachable(
                f"{self} is full; raise its maxmemory, or lower --queue-size"
            ) from None
        except (errors.ConnectionError, errors.TimeoutError) as error:
            raise Unreachable(f"{self} is unreachable ({str(error).rstrip('.')})") from None
        except errors.InvalidResponse:
            raise UsageError(f"what answers in place of {self} is not Redis") from None
        except errors.RedisError as error:
            kind = Unreachable if str(error).startswith(("MISCONF", "BUSY")) else ThinwireError
            raise kind(f"{self} refuses {command[0]}: {str(error)[:300]}") from None
        except TypeError as error:  # Options in the URL are first used here.
            raise UsageError(f"--db cannot be used: {error}") from None


def _sending_in_pieces(base: Any) -> type:
    """A timeout covers a whole send, so on a slow link a large episode would never get through."""

    class Chunked(base):  # type: ignore[misc]
        def send_packed_command(self, command: Any, check_health: bool = True) -> None:
            views = [memoryview(part) for part in command]
            starts = ((view, at) for view in views for at in range(0, len(view), _PIECE_BYTES))
            pieces = [view[at : at + _PIECE_BYTES] for view, at in starts]
            super().send_packed_command(pieces, check_health)

    return Chunked
