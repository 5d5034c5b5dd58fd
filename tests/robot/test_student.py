"""Learning from pixels with a teacher, and from several frames."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support.commands import in_process
from support.robots import QUICK, RECALL, Recall, episode, name, new_replay, records, to_the_end
from thinwire import UsageError
from thinwire.recipes.robot.environment import PEG, PEG_CAMERA, Environment
from thinwire.recipes.robot.options import TrainOptions
from thinwire.recipes.robot.replay import read_index
from thinwire.recipes.robot.settings import settings_for
from thinwire.recipes.robot.simulator import Simulator

pytestmark = pytest.mark.usefixtures("workdir")

RUN = ["--env", RECALL, "--run-dir", "run", *QUICK, "--gamma", "0"]
RATES = ["--actor-lr", "3e-3", "--critic-lr", "1e-2", "--student-lr", "3e-3"]


def evaluate(*flags):
    return json.loads(in_process("robot", "evaluate", "run", "--json", *flags).stdout)


def test_a_student_learns_from_two_frames_what_its_teacher_is_told():
    flags = [*RUN, *RATES, "--history-len", "2", "-n", "2", "--compress", "int4"]
    output = to_the_end("train", *flags, "--max-updates", "500", "--student-batch-size", "8")
    assert "a teacher learns from privileged state of size 1" in output
    assert records()[-1]["loss/student"] < 0.02
    assert evaluate("--env", RECALL)["mean_return"] > -2  # From one frame, -5.4 is the best.

    assert "resuming from update 500" in to_the_end("train", *flags, "--max-updates", "501")
    assert evaluate("--env", RECALL)["mean_return"] > -2


def test_without_a_teacher_td3_sees_the_frames_and_a_run_cannot_change_that():
    flags = [*RUN, "--history-len", "3", "--max-updates", "5"]
    assert "teacher" not in to_the_end("train", *flags, "--teacher", "off")
    assert "loss/student" not in records()[-1]
    assert evaluate("--env", RECALL, "--episodes", "1")["mean_length"] == 10
    refused = to_the_end("trainer", *flags, status=2)
    assert "does not fit this job" in refused
    assert "it was trained with --teacher off, so give that flag" in refused
    again = to_the_end("trainer", *flags, "--teacher", "off", "--max-minutes", "1e-9")
    assert "this run had already reached --max-minutes 1e-09" in again
    refused = in_process("robot", "evaluate", "run", "--env", "Pendulum-v1", status=2).stderr
    assert "is for images of 1x32x32 and 1 action, but Pendulum-v1 has a vector of 3 and" in refused


@pytest.mark.parametrize(
    ("states", "message"),
    [
        ([None], "finite numbers"),
        ([[]], "finite numbers"),
        ([{}], "an array"),
        ([[1], [1, 2]], "size"),
    ],
)
def test_a_wrong_privileged_state_is_named(states, message, monkeypatch):
    rest = iter(states)
    monkeypatch.setattr(Recall, "privileged_state", lambda _: next(rest))
    with pytest.raises(UsageError, match=rf"privileged_state\(\) must return .*{message}"):
        Simulator(Environment(RECALL, {}), for_training=True).play(lambda _: np.zeros(1, "f4"), 0)


def test_a_task_without_the_method_has_no_teacher(monkeypatch):
    monkeypatch.setattr(Recall, "privileged_state", [1.0])
    spaces = Simulator(Environment(RECALL, {}), for_training=True).spaces
    assert not settings_for(spaces, {}).teacher
    for flags in ({"teacher": "on"}, {"student_lr": 0.1}):
        with pytest.raises(UsageError, match="need"):
            settings_for(spaces, TrainOptions(**flags).given())


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.integers(1, 12), min_size=1, max_size=6), st.integers(1, 6))
def test_a_history_stays_within_its_episode_as_the_ring_turns(lengths, history_len):
    replay, frames = new_replay(capacity=20), []
    for number, length in enumerate(lengths, 1):
        replay.add({name(number): episode(number, length)})
        frames += [(number, step) for step in range(length + 1)]
    kept = frames[-20:]
    stacks = replay.observations(np.arange(replay.index.first, len(frames)), history_len)["vector"]
    for (number, step), stack in zip(kept, stacks, strict=True):
        earlier = [(number, step - back) for back in reversed(range(history_len))]
        assert stack.tolist() == [x for each in earlier for x in (each if each in kept else (0, 0))]


@pytest.mark.usefixtures("opengl")
def test_the_camera_task_has_a_teacher_who_sees_what_the_state_task_shows():
    def watch(seen):
        assert all("privileged" not in each for each in seen)
        return np.float32([0.3, -0.2, -1])

    tasks = Environment(PEG_CAMERA, {"height": 48, "width": 64}), Environment(PEG, {})
    camera, state = (Simulator(task, for_training=True) for task in tasks)
    parts = camera.play(watch, 3).observations
    camera.close()
    np.testing.assert_array_equal(parts["privileged"], state.play(watch, 3).observations["vector"])
    assert settings_for(camera.spaces, TrainOptions(env=PEG_CAMERA).given()).teacher
    assert not state.spaces.privileged


@pytest.mark.usefixtures("opengl")
def test_a_camera_run_of_the_first_release_plays_and_resumes():
    shutil.copytree(Path(__file__).with_name("stored"), ".", dirs_exist_ok=True)
    assert evaluate("--episodes", "3")["mean_return"] == pytest.approx(-0.000637, abs=1e-4)
    flags = ["--env", PEG_CAMERA, "--env-options", "height=16", "width=16", "--run-dir", "run"]
    flags += ["--config", "config.yml", "--hidden", "8", "--min-transitions", "100"]
    flags += ["--max-updates-per-sample", "2"]
    output = to_the_end("train", *flags, "--max-updates", "40")
    assert "resuming from update 5 in run, with 202 transitions" in output
    assert read_index(Path("run/replay/0")).episodes > 2
    assert not Path("run/set-aside").exists()
