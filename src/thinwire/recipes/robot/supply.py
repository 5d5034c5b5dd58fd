"""A trainer's source of transitions: the store, and each machine's buffer."""

import os
import socket
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import thinwire
from thinwire.comm import control
from thinwire.diagnose.secrets import redact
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

_FAREWELL_SECONDS = 10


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
        self._task, self._run_dir = str(environment), options.folder
        self._store, self._keeps = open_store(options), job.local_rank == 0
        keepers = control.gather(self._keeps)
        self._machine, self._machines = sum(keepers[: job.rank + 1]) - 1, sum(keepers)
        self._folder = options.folder / REPLAY / str(self._machine)
        earlier: list[Any] = [each for each in control.together(self._earlier_run) if each]
        self._run: str = earlier[0][0] if earlier else _new_name()
        self._known_spaces: Any = earlier[0][1] if earlier else None
        self.herald = None
        if job.rank == 0:
            self.herald = Herald(
                self._store, self._run, environment.without_secrets(), options.queue_size
            )
        self._outage = Waiting("the trainer" + f" on {socket.gethostname()}" * (self._machines > 1))
        self._intake: Intake | None = None

    def spaces(self) -> Spaces:
        """From an earlier buffer, or else from the first sampler to make the task."""
        waiting = Waiting("the trainer")

        def look() -> Any:
            if not self.herald or not self._bearing_outages(self.herald.post):
                return None
            if found := self.herald.spaces():
                return vars(found)
            waiting.mention(f"a sampler to make {self._task} and join it on {self._store}")
            return None

        while not (known := self._known_spaces or control.together(look)[0]):
            time.sleep(PAUSE_SECONDS)
        waiting.end()
        return Spaces.of(known)

    def open(self, spaces: Spaces, capacity: int) -> Replay:
        def create() -> None:
            if not self._keeps or read_index(self._folder):
                return
            if self._known_spaces:
                advice = "Give each machine its --node-rank, so that it finds its own again"
                say(f"{self._folder} starts empty on {socket.gethostname()}. {advice}", "warning")
            index = Index(run=self._run, task=self._task, spaces=spaces, capacity=capacity)
            Replay.create(self._folder, index)

        control.together(create)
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
        """Take episodes until there are `wanted` more transitions, and post rank 0's notes."""

        def take() -> list[Any]:
            if not (intake := self._intake):
                return [0, 0, False, [], lead]
            arrived: list[Episode] = []

            def take_and_post() -> None:
                # In this order, since a database that is full takes no note until it is drained.
                intake.take(wanted / self._machines, arrived)
                if self.herald:
                    self.herald.post()

            self._bearing_outages(take_and_post)
            index = self._replay.index
            outcomes = [(e.total_reward, len(e), e.success, e.noise) for e in arrived]
            return [index.transitions, index.episodes, self._replay.is_empty, outcomes, lead]

        transitions, episodes, empty, outcomes, leads = zip(*control.together(take), strict=True)
        new = [Outcome(*each) for listed in outcomes for each in listed]
        if new and not self._intake:
            self._replay.refresh()
        return Stock(sum(transitions), sum(episodes), any(empty), new, leads[0])

    def finish(self) -> None:
        """Tell the samplers, if the database allows that soon."""
        if self.herald:
            self.herald.finish()
            deadline = time.monotonic() + _FAREWELL_SECONDS
            while not self._bearing_outages(self.herald.post) and time.monotonic() < deadline:
                time.sleep(PAUSE_SECONDS)

    def __str__(self) -> str:
        return str(self._store)

    def _earlier_run(self) -> list[Any] | None:
        if (index := read_index(self._folder)) and redact(index.task) != self._task:
            raise UsageError(
                f"{self._run_dir} holds a run on {redact(index.task)}, and not {self._task}. "
                "Choose another --run-dir; or --fresh moves that run aside and starts again"
            )
        return [index.run, vars(index.spaces)] if index else None

    def _bearing_outages(self, action: Callable[[], None]) -> bool:
        try:
            action()
        except Unreachable as error:
            self._outage.mention("the database", f": {error}", is_trouble=True)
            return False
        self._outage.end()
        return True


def _new_name() -> str:
    return control.gather(os.urandom(8).hex())[0]
