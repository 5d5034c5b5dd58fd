"""Collect episodes for the trainer, from the store into each machine's buffer."""

import os
import socket
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import thinwire
from thinwire import UsageError
from thinwire.console import redact, say
from thinwire.recipes.resuming import AFRESH
from thinwire.recipes.robot.episodes import Episode
from thinwire.recipes.robot.log import Outcome
from thinwire.recipes.robot.options import TrainerOptions
from thinwire.recipes.robot.protocol import Publisher
from thinwire.recipes.robot.receiver import Receiver
from thinwire.recipes.robot.replay import Index, Replay, read_index
from thinwire.recipes.robot.spaces import Spaces
from thinwire.recipes.robot.stores.opening import open_store
from thinwire.recipes.robot.stores.store import Unreachable
from thinwire.recipes.robot.waiting import PAUSE_SECONDS, WaitReporter

REPLAY = "replay"

_LAST_POST_SECONDS = 10


class Totals(NamedTuple):
    """Over all machines, since the run began."""

    transitions: int
    episodes: int
    is_anywhere_empty: bool
    outcomes: list[Outcome]
    """Of the episodes that are new."""
    from_rank_0: Any
    """What rank 0 passed along."""


class Collector:
    """A machine's first rank takes that machine's share of the episodes."""

    def __init__(self, job: thinwire.Job, options: TrainerOptions) -> None:
        environment = options.environment()
        self._job, self._task, self._run_dir = job, str(environment), options.folder
        self._store, self._has_buffer = open_store(options), job.local_rank == 0
        owners = job.gather(self._has_buffer)
        self._machine, self._machines = sum(owners[: job.rank + 1]) - 1, sum(owners)
        self._folder = options.folder / REPLAY / str(self._machine)
        earlier: list[Any] = [each for each in job.together(self._earlier_run) if each]
        self._run: str = earlier[0][0] if earlier else job.gather(os.urandom(8).hex())[0]
        self._known_spaces: Any = earlier[0][1] if earlier else None
        self.publisher = None
        if job.rank == 0:
            self.publisher = Publisher(
                self._store, self._run, environment.without_secrets(), options.queue_size
            )
        where = f" on {socket.gethostname()}" * (self._machines > 1)
        self._outage = WaitReporter(f"the trainer{where}")
        self._receiver: Receiver | None = None

    def spaces(self) -> Spaces:
        """From an earlier buffer, or else from the first sampler to make the task."""
        waiting = WaitReporter("the trainer")

        def look() -> Any:
            if not self.publisher or not self._unless_unreachable(self.publisher.post):
                return None
            if found := self.publisher.spaces():
                return vars(found)
            waiting.mention(f"a sampler to make {self._task} and join it on {self._store}")
            return None

        while not (known := self._known_spaces or self._job.together(look)[0]):
            time.sleep(PAUSE_SECONDS)
        waiting.end()
        return Spaces.of(known)

    def open(self, spaces: Spaces, capacity: int) -> Replay:
        def create() -> None:
            if not self._has_buffer or read_index(self._folder):
                return
            if self._known_spaces:
                advice = "Give each machine its --node-rank, so that it finds its own again"
                say(f"{self._folder} starts empty on {socket.gethostname()}. {advice}", "warning")
            index = Index(run=self._run, task=self._task, spaces=spaces, capacity=capacity)
            Replay.create(self._folder, index)

        self._job.together(create)
        index = read_index(self._folder)
        assert index
        if self._has_buffer and index.capacity != capacity:
            say(f"the replay buffer keeps its size of {index.capacity:,} frames")
        self._replay = Replay(self._folder, index)
        if self._has_buffer:
            place = (self._machine, self._machines)
            self._receiver = Receiver(self._store, self._replay, self._run_dir, *place)
        return self._replay

    def exchange(self, wanted: float, from_rank_0: Any = None) -> Totals:
        """Take episodes until there are `wanted` more transitions, and post rank 0's status."""

        def take() -> list[Any]:
            if not (receiver := self._receiver):
                return [0, 0, False, [], from_rank_0]
            arrived: list[Episode] = []

            def take_and_post() -> None:
                # In this order, since a database that is full takes no status until it is drained.
                receiver.take(wanted / self._machines, arrived)
                if self.publisher:
                    self.publisher.post()

            self._unless_unreachable(take_and_post)
            index = self._replay.index
            outcomes = [(e.total_reward, len(e), e.success, e.noise) for e in arrived]
            return [index.transitions, index.episodes, self._replay.is_empty, outcomes, from_rank_0]

        transitions, episodes, empty, outcomes, passed = zip(*self._job.together(take), strict=True)
        new = [Outcome(*each) for listed in outcomes for each in listed]
        if new and not self._receiver:
            self._replay.refresh()
        return Totals(sum(transitions), sum(episodes), any(empty), new, passed[0])

    def finish(self) -> None:
        """Tell the samplers, if the database allows that soon."""
        if self.publisher:
            self.publisher.finish()
            deadline = time.monotonic() + _LAST_POST_SECONDS
            while not self._unless_unreachable(self.publisher.post) and time.monotonic() < deadline:
                time.sleep(PAUSE_SECONDS)

    def __str__(self) -> str:
        return str(self._store)

    def _earlier_run(self) -> list[Any] | None:
        if (index := read_index(self._folder)) and redact(index.task) != self._task:
            raise UsageError(
                f"{self._run_dir} holds a run on {redact(index.task)}, and not {self._task}. "
                f"Choose another --run-dir; or {AFRESH}"
            )
        return [index.run, vars(index.spaces)] if index else None

    def _unless_unreachable(self, action: Callable[[], None]) -> bool:
        try:
            action()
        except Unreachable as error:
            self._outage.mention("the database", f": {error}", is_trouble=True)
            return False
        self._outage.end()
        return True
