"""Rank 0 keeps the status and the weights in the store up to date."""

import dataclasses
import os
from contextlib import suppress
from typing import Any

from torch import nn

from thinwire import ThinwireError
from thinwire.recipes.robot import protocol
from thinwire.recipes.robot.options import Environment
from thinwire.recipes.robot.packets import Malformed, pack
from thinwire.recipes.robot.spaces import Spaces
from thinwire.recipes.robot.stores.store import Store, Unreachable


class Publisher:
    def __init__(self, store: Store, run: str, environment: Environment, queue_size: int) -> None:
        self._store, self._weights = store, b""
        self._status = protocol.Status(
            run=run, trainer=os.urandom(8).hex(), environment=environment, queue_size=queue_size
        )
        self._posted: protocol.Status | None = None
        self._earlier: set[str] = set()

    def spaces(self) -> Spaces | None:
        with suppress(Malformed, Unreachable):
            return protocol.read_spaces(self._store, self._status.trainer)
        return None

    def offer(self, actor: nn.Module, updates: int, header: dict[str, Any]) -> None:
        """For the next `post`."""
        weights = {name: each.cpu().numpy() for name, each in actor.state_dict().items()}
        self._weights = pack(header, weights)
        self._status = dataclasses.replace(self._status, weights=updates)

    def finish(self) -> None:
        self._status = dataclasses.replace(self._status, has_finished=True)

    def post(self) -> None:
        """Whatever the store lacks, since it may have lost what it had."""
        try:
            found = protocol.read_status(self._store)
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
                self._store.write(protocol.WEIGHTS, self._weights)
            protocol.write_status(self._store, self._status)
            self._posted = self._status
