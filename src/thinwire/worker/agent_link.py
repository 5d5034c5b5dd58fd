"""A rank's end of the link to its agent: lines of JSON on a Unix socket. No torch here."""

import contextlib
import json
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from thinwire.worker.rank_folder import RankFolder

VERSION = 1

_LONGEST_ADDRESS = 100
_RECEIPT_SECONDS = 10
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


@dataclass(frozen=True, kw_only=True)
class MembershipChange:
    """The agent's order to go on as `rank` of a job with one rank for each weight."""

    generation: int
    after_step: int
    rank: int
    weights: Sequence[float]
    store_host: str
    store_port: int
    environment: Mapping[str, str]


class AgentLink:
    def __init__(self, folder: RankFolder, timeout: float | None = None) -> None:
        self._name, self._unread = folder.path.name, b""
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(timeout)
        with contextlib.suppress(OSError):  # Then each use fails, and callers expect that.
            at_address(folder.path.parent, self._socket.connect)

    def send(self, kind: str, **facts: object) -> None:
        send(self._socket, kind, folder=self._name, pid=os.getpid(), **facts)

    def receive(self) -> list[MembershipChange]:
        """What has arrived. It never waits."""
        with contextlib.suppress(OSError):
            while data := self._socket.recv(1 << 16, socket.MSG_DONTWAIT):
                self._unread += data
        *lines, self._unread = self._unread.split(b"\n")
        return [MembershipChange(**json.loads(line)["change"]) for line in lines]

    def await_receipt(self) -> None:
        """The agent hangs up once it has taken in all that was sent."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
            self._socket.recv(1)

    def close(self) -> None:
        self._socket.close()


def tell_agent(kind: str, **facts: object) -> bool:
    """Return whether it was sent. A link of its own suits any thread and any forked process."""
    if folder := RankFolder.of_this_rank():
        with (
            contextlib.suppress(OSError),
            contextlib.closing(AgentLink(folder, _RECEIPT_SECONDS)) as link,
        ):
            link.send(kind, **facts)
            link.await_receipt()  # Or the agent could see this process end first.
            return True
    return False


def send(connection: socket.socket, kind: str, **facts: Any) -> None:
    line = json.dumps({"version": VERSION, "kind": kind, **facts}) + "\n"
    connection.sendall(line.encode(), _NO_SIGPIPE)


def at_address(folder: Path, bind_or_connect: Callable[[str], None]) -> None:
    """A socket's path must be short, so on Linux a deep folder is named by a descriptor."""
    descriptor, path = os.open(folder, os.O_RDONLY), str(folder / "agent")
    try:
        is_short = len(os.fsencode(path)) <= _LONGEST_ADDRESS
        bind_or_connect(path if is_short else f"/proc/self/fd/{descriptor}/agent")
    finally:
        os.close(descriptor)
