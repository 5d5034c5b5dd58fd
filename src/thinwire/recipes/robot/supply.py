"""A trainer's source of transitions: the store, and each machine's buffer."""

import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import thinwire
from thinwire.basics import peers
from thinwire.errors import UsageError
from thinwire.recipes.robot.episodes import Episode
from thinwire.recipes.robot.herald import Herald
from thinwire.recipes.robot.intake import Intake
from thinwire.recipes.robot.options import Environment, Learning
from thinwire.recipes.robot.replay import Index, Replay, read_index
from thinwire.recipes.robot.report import Outcome
from thinwire.recipes.robot.spaces import Spaces
from thinwire.recipes.robot.stores.opening import open_store
from thinwire.recipes.robot.stores.store import Unreachable
from thinwire.recipes.robot.waiting import PAUSE_SECONDS, Waiting
from thinwire.terminal import say

REPLAY = "replay"


class Stock(NamedTuple):
    """Over all machines, since the run began."""

    transitions: int
    episodes: int
    is_anywhere_empty: bool
    outcomes: list[Outcome]
    """Of the episodes that are new."""
    lead: Any
    """What rank 0 passed along."""


class Supply:
    """A machine's first rank takes that machine's share of the episodes."""

    def __init__(self, job: thinwire.Job, options: Learning, environment: Environment) -> None:
        self._task, self._run_dir, self._store = (
            str(environment),
            options.folder,
            open_store(options),
        )
        self._keeps = job.local_rank == 0
        keepers = peers.gather(self._keeps)
        self._machine, self._machines = sum(keepers[: job.rank + 1]) - 1, sum(keepers)
        self._folder = options.folder / REPLAY / str(self._machine)
        self.herald = (
            Herald(self._store, environment, options.queue_size) if job.rank == 0 else None
        )
        self._outage = Waiting("the trainer" + f" on {socket.gethostname()}" * (self._machines > 1))
        self._intake: Intake | None = None

    def spaces(self) -> Spaces:
        """From an earlier buffer, or else from the first sampler to make the task."""
        waiting = Waiting("the trainer")

        def look() -> Any:
            if index := read_index(self._folder):
                if index.task != self._task:
                    raise UsageError(
                        f"{self._run_dir} holds a run on {index.task}, and not {self._task}. "
                        "Choose another --run-dir; or --fresh moves that run aside and starts again"
                    )
                return vars(index.spaces)
            with self._bearing_outages():
                if self.herald and (found := self.herald.spaces()):
                    return vars(found)
                if self.herald:
                    waiting.mention(f"a sampler to make {self._task} and join it on {self._store}")
            return None

        while not (known := [each for each in peers.together(look) if each]):
            time.sleep(PAUSE_SECONDS)
        waiting.end()
        return Spaces.of(known[0])

    def open(self, spaces: Spaces, capacity: int) -> Replay:
        def create() -> None:
            if self._keeps and not read_index(self._folder):
                Replay.create(
                    self._folder, Index(task=self._task, spaces=spaces, capacity=capacity)
                )

        peers.together(create)
        index = read_index(self._folder)
        assert index
        if self._keeps and index.capacity != capacity:
            say(f"the replay buffer keeps its size of {index.capacity:,} frames")
        self._replay = Replay(self._folder, index)
        if self._keeps:
            place = (self._machine, self._machines)
            self._intake = Intake(self._store, self._replay, self._run_dir, *place)
        return self._replay

    def exchange(self, wanted: float, lead: Any = None) -> Stock:
        """Post rank 0's notes, and take episodes until there are `wanted` more transitions."""

        def take() -> list[Any]:
            arrived: list[Episode] = []
            if not self._intake:
                return [0, 0, False, [], lead]
            with self._bearing_outages():
                if self.herald:
                    self.herald.post()
                share = max(wanted / self._machines, self._replay.is_empty)
                self._intake.take(share, arrived)
            index = self._replay.index
            outcomes = [
                (each.total_reward, len(each), each.success, each.noise) for each in arrived
            ]
            return [index.transitions, index.episodes, self._replay.is_empty, outcomes, lead]

        transitions, episodes, empty, outcomes, leads = zip(*peers.together(take), strict=True)
        new = [Outcome(*each) for listed in outcomes for each in listed]
        if new and not self._intake:
            self._replay.refresh()
        return Stock(sum(transitions), sum(episodes), any(empty), new, leads[0])

    def __str__(self) -> str:
        return str(self._store)

    @contextmanager
    def _bearing_outages(self) -> Iterator[None]:
        try:
            yield
        except Unreachable as error:
            self._outage.mention("the database", f": {error}", is_trouble=True)
        else:
            self._outage.end()
