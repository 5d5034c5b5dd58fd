"""One sampler: it plays episodes with the newest actor, and hands each to the store."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from thinwire import UsageError, derive_seed
from thinwire.recipes.robot import protocol
from thinwire.recipes.robot.environment import Environment
from thinwire.recipes.robot.episodes import Episode, EpisodeName
from thinwire.recipes.robot.options import SamplerOptions
from thinwire.recipes.robot.packets import Malformed, unpack
from thinwire.recipes.robot.policy import Policy
from thinwire.recipes.robot.simulator import FIRST_TRAINING_SEED, Simulator
from thinwire.recipes.robot.spaces import Arrays
from thinwire.recipes.robot.stores.opening import open_store
from thinwire.recipes.robot.stores.store import Unreachable
from thinwire.recipes.robot.waiting import Phase, WaitReporter

T = TypeVar("T")


class Finished(Exception):
    """The trainer has."""


class Sampler:
    def __init__(self, options: SamplerOptions, number: int, beat: Callable[[Phase], None]) -> None:
        """`number` counts from 1. `beat` tells the supervisor that this process is not stuck."""
        self._store, self._beat = open_store(options), beat
        self._waiting = WaitReporter(f"sampler {number}")
        self._noise_share = number / (options.samplers or 1)
        self._name = EpisodeName(os.urandom(8).hex(), 0)
        # With its name, since a restart or another machine must not play the same episodes.
        self._rng = np.random.default_rng(derive_seed(options.seed, self._name))
        self._last_at_work = self._introduced_to = ""
        self._policy: Policy | None = None
        self._exploration, self._fetched, self._fetch_every = np.ones((1, 2)), ("", -1), 1
        names_a_task = options.env or options.env_options
        self._environment = options.environment() if names_a_task else self._trainers_task()
        beat(Phase.STARTING)
        self._simulator = Simulator(self._environment, for_training=True)

    def deliver_one(self) -> None:
        run = self._until(self._run_to_join)
        self._beat(Phase.PLAYING)
        packet = self._play().pack(run)
        self._until(lambda: self._is_delivered(packet))
        self._name = self._name._replace(number=self._name.number + 1)

    def _until(self, attempt: Callable[[], T | None]) -> T:
        while True:
            self._beat(Phase.AT_THE_STORE)
            try:
                if result := attempt():
                    self._waiting.end()
                    return result
            except Unreachable as error:
                self._waiting.pause("the database", f": {error}", is_trouble=True)
            except Malformed as error:
                self._waiting.pause("the trainer to write again", f": {error}", is_trouble=True)

    def _status(self) -> protocol.Status | None:
        status = protocol.read_status(self._store)
        if status and status.has_finished and status.trainer == self._last_at_work:
            raise Finished
        if not status or status.has_finished:
            self._waiting.pause(f"a trainer to start on {self._store}")
            return None
        self._last_at_work = status.trainer
        return status

    def _trainers_task(self) -> Environment:
        environment = self._until(self._status).environment
        if environment.names_code:
            raise UsageError(
                f"the trainer's task is {environment}. Give it with --env and --env-options, since "
                "a database is not trusted to name code or files"
            )
        return environment

    def _run_to_join(self) -> str | None:
        if not (status := self._status()):
            return None
        if status.environment != self._environment.without_secrets():
            how = "with its" if status.environment.names_code else "without"
            other = (
                f"; the one on {self._store} has {status.environment}. To join that one, start "
                f"the samplers again {how} --env and --env-options"
            )
            self._waiting.pause(f"a trainer of {self._environment}", other)
            return None
        if status.trainer != self._introduced_to or not self._store.read(protocol.SPACES):
            protocol.write_spaces(self._store, status.trainer, self._simulator.spaces)
            self._introduced_to = status.trainer
        is_due = self._name.number % self._fetch_every == 0
        if status.weights < 0:
            self._policy = None
        elif is_due and (status.trainer, status.weights) != self._fetched:
            self._fetch()
            self._fetched = (status.trainer, status.weights)
        return status.run

    def _fetch(self) -> None:
        packet = self._store.read(protocol.WEIGHTS)
        with protocol.reading(self._store, protocol.WEIGHTS):
            header, arrays = unpack(packet or b"")
            policy = Policy(header, {name: torch.tensor(each) for name, each in arrays.items()})
            exploration = np.array(header["exploration"], float).reshape(-1, 2)
            self._fetch_every = max(int(header["fetch_every"]), 1)
        if policy.spaces != (own := self._simulator.spaces.observed):
            raise UsageError(f"the trainer has {policy.spaces}, but this machine's task has {own}")
        self._policy, self._exploration = policy, exploration

    def _play(self) -> Episode:
        rng, policy, size = self._rng, self._policy, self._simulator.spaces.actions
        noises, shares = self._exploration.T
        noise = float(rng.choice(noises, p=shares / shares.sum())) * self._noise_share

        def act(seen: Sequence[Arrays]) -> NDArray[np.float32]:
            self._beat(Phase.PLAYING)
            if policy is None:
                return rng.uniform(-1, 1, size).astype(np.float32)
            return (policy(seen) + rng.normal(0, noise, size)).clip(-1, 1).astype(np.float32)

        episode = self._simulator.play(act, int(rng.integers(FIRST_TRAINING_SEED, 2**31)))
        return dataclasses.replace(episode, noise=noise if policy else 1.0)

    def _is_delivered(self, packet: bytes) -> bool:
        if not (status := self._status()):
            return False
        if self._store.offer(str(self._name), packet, status.queue_size):
            return True
        full = f": the queue in {self._store} is full, with {status.queue_size} episodes"
        self._waiting.pause("the trainer to take episodes", full)
        return False
