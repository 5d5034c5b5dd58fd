"""Time TD3's updates beside stable-baselines3's, on Pendulum and one thread.

Both have an actor and two critics with two hidden layers, and draw from their own replay buffers.
They take turns, and each ratio is the median over the turns.

    pip install stable-baselines3
    python scripts/robot_beside_sb3.py
"""

import argparse
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import stable_baselines3
import torch

from thinwire.recipes.robot.environment import Environment
from thinwire.recipes.robot.episodes import EpisodeName
from thinwire.recipes.robot.replay import Index, Replay
from thinwire.recipes.robot.settings import settings_for
from thinwire.recipes.robot.simulator import Simulator
from thinwire.recipes.robot.td3 import TD3

TASK, HIDDEN, EPISODES, UPDATES_A_TURN = "Pendulum-v1", (256, 256), 10, 100


def ours(batch_size, delay, folder):
    simulator, rng = Simulator(Environment(TASK, {})), np.random.default_rng(0)
    given = {"hidden": HIDDEN, "batch_size": batch_size, "actor_delay": delay}
    settings, cpu = settings_for(simulator.spaces, given), torch.device("cpu")
    replay = Replay.create(
        folder, Index(run="", task=TASK, spaces=simulator.spaces, capacity=10**6)
    )
    for number in range(EPISODES):
        episode = simulator.play(lambda _: rng.uniform(-1, 1, 1).astype(np.float32), number)
        replay.add({EpisodeName("0" * 16, number): episode})
    td3 = TD3(simulator.spaces, settings, cpu)

    def turn():
        list(td3.updates(replay, range(UPDATES_A_TURN), rng))

    return turn


def theirs(batch_size, delay):
    model = stable_baselines3.TD3(
        "MlpPolicy",
        TASK,
        learning_starts=10**6,
        policy_delay=delay,
        policy_kwargs={"net_arch": list(HIDDEN)},
        device="cpu",
    )
    model.learn(200 * EPISODES)
    return lambda: model.train(UPDATES_A_TURN, batch_size)


def rate_of(turn, clock):
    started = clock()
    turn()
    return UPDATES_A_TURN / (clock() - started)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[16, 64, 256])
    parser.add_argument("--actor-delays", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is not idle")
    flags = parser.parse_args()
    clock = time.process_time if flags.cpu_time else time.perf_counter
    torch.set_num_threads(1)
    print(f"updates a second, beside stable-baselines3 {stable_baselines3.__version__}")
    for size, delay in itertools.product(flags.batch_sizes, flags.actor_delays):
        with tempfile.TemporaryDirectory() as folder:
            turns = (ours(size, delay, Path(folder)), theirs(size, delay))
            rates = [[rate_of(turn, clock) for turn in turns] for _ in range(flags.turns + 1)][1:]
        own, other = map(statistics.median, zip(*rates, strict=True))
        ratio = statistics.median(first / second for first, second in rates)
        print(f"batch {size}, actor delay {delay}: {own:.0f} and {other:.0f}, {ratio:.2f}×")
