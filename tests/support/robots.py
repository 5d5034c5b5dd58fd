"""Episodes, tasks that misbehave, and a private Redis."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import redis

from support.commands import ROOT, THINWIRE, eventually
from thinwire.bench.ranks import free_port
from thinwire.recipes.robot.episodes import Episode, EpisodeName
from thinwire.recipes.robot.replay import Index, Replay, read_index
from thinwire.recipes.robot.spaces import Spaces

SPACES = Spaces(vector=2, image=(), actions=1)
REACH, RECALL = "support.robots:Reach-v0", "support.robots:Recall-v0"
QUICK = ["--hidden", "32", "--min-transitions", "100", "--batch-size", "32", "--log-every", "50"]


class Reach(gymnasium.Env):
    """Act as the observation says. `fault` strikes once in each run, or with `always` each time."""

    observation_space = gymnasium.spaces.Box(-1, 1, (1,))
    action_space = gymnasium.spaces.Box(2, 6, (1,))

    def __init__(self, fault="", always=False):
        self._fault, self._always, self._steps = fault, always, 0
        with Path("simulators").open("a") as made:
            print(os.getpid(), file=made)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._goal = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self._goal, {}

    def step(self, action):
        miss, self._steps = abs(float(action[0]) - 4 - float(self._goal[0])), self._steps + 1
        if self._fault and (self._always or (self._steps == 25 and not Path("struck").exists())):
            Path("struck").touch()
            miss = self._misbehave()
        return self.reset()[0], -miss, False, False, {"is_success": miss < 0.2}

    def _misbehave(self):
        if self._fault == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        if self._fault == "slow":
            time.sleep(1)
            return 0.0
        if self._fault == "hang":
            time.sleep(1000)
        return np.nan if self._fault == "nan" else None.get("trajectory")


class Recall(gymnasium.Env):
    """Act as the picture before this one said. Only training may ask what that was."""

    observation_space = gymnasium.spaces.Box(0, 255, (32, 32), np.uint8)
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._shown, self._is_training = 0.0, seed >= 2**20
        return self._show(), {}

    def step(self, action):
        miss = abs(float(action[0]) - self._goal)
        return self._show(), -miss, False, False, {"is_success": miss < 0.2}

    def privileged_state(self):
        assert self._is_training
        return [self._goal]

    def _show(self):
        self._goal, self._shown = self._shown, self.np_random.choice([-0.6, 0.6])
        picture = np.zeros((32, 32), np.uint8)
        picture[:, 8 if self._shown < 0 else 24] = 255
        return picture


gymnasium.register("Reach-v0", Reach, max_episode_steps=10)
gymnasium.register("Recall-v0", Recall, max_episode_steps=10)


def episode(number, steps=3, *, is_terminal=False):
    """Its observations are its number and the step, and each reward is the step's."""
    counted = np.arange(steps + 1, dtype=np.float32)
    return Episode(
        observations={"vector": np.stack([np.full_like(counted, number), counted], axis=1)},
        actions=counted[:-1, None] / steps,
        rewards=counted[:-1],
        is_terminal=is_terminal,
    )


def name(number, sampler="a"):
    return EpisodeName(sampler * 16, number)


def new_replay(capacity=100, folder="replay"):
    return Replay.create(Path(folder), Index(run="t", task="t", spaces=SPACES, capacity=capacity))


def reopened(folder="replay"):
    return Replay(Path(folder), read_index(Path(folder)))


def records(folder="run"):
    path = Path(folder, "metrics.jsonl")
    return (
        [json.loads(line) for line in path.read_text().split("\n")[1:-1]] if path.exists() else []
    )


@contextlib.contextmanager
def robot(action, *flags):
    """The process, and a function for all that it has printed so far."""
    log, command = Path(f"{action}-{time.monotonic_ns()}.log"), [*THINWIRE, "robot", action, *flags]
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join(str(ROOT / each) for each in ("tests", "src"))
    }
    with (
        log.open("w") as sink,
        subprocess.Popen(command, stdout=sink, stderr=sink, env=variables) as process,
    ):
        try:
            yield process, log.read_text
        finally:
            process.terminate()


def to_the_end(action, *flags, status=0):
    with robot(action, *flags) as (process, output):
        assert process.wait(200) == status, output()
    assert "Traceback" not in output()
    return output()


class RedisServer:
    def __init__(self, password=None, *, is_durable=True):
        if not shutil.which("redis-server"):
            pytest.skip("redis-server is not installed")
        self.port, self._password, self._is_durable = free_port(), password, is_durable
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis("127.0.0.1", self.port, password=password)
        self.start()

    def start(self):
        flags = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        flags += ["--appendonly", "yes", "--appendfsync", "always"] * self._is_durable
        flags += ["--requirepass", self._password] * bool(self._password)
        self.process = subprocess.Popen(["redis-server", *flags], stdout=subprocess.DEVNULL)
        eventually(self._answers)

    def close(self):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        with contextlib.suppress(redis.ConnectionError):
            return self.client.ping()
        return False
