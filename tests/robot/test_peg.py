"""The peg-in-hole task, and other tasks as the learner sees them."""

import contextlib
import json
import sys
import warnings

import av
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

import thinwire.recipes.robot.task  # noqa: F401
from support.commands import in_process, run
from thinwire.recipes.robot.environment import PEG, PEG_CAMERA, Environment
from thinwire.recipes.robot.simulator import Simulator
from thinwire.recipes.robot.spaces import Spaces


def until_it_ends(env, act):
    steps = []
    while not steps or not any(steps[-1][2:4]):
        steps.append(env.step(np.float32(act())))
    return steps


def evaluate(*flags, status=0):
    return in_process("robot", "evaluate", *flags, status=status)


@pytest.mark.usefixtures("opengl")
@pytest.mark.parametrize("task", [PEG, PEG_CAMERA])
def test_gymnasiums_checker(task):
    with gymnasium.make(task, render_mode="rgb_array") as env, warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        check_env(env.unwrapped)


def test_the_script_solves_it_and_chance_does_not():
    scripted, chance = (
        json.loads(evaluate("--policy", policy, "--episodes", "30", "--json").stdout)
        for policy in ("scripted", "random")
    )
    assert (scripted["success_rate"], chance["success_rate"]) == (1, 0)
    assert scripted["mean_return"] > 70 > 1 > chance["mean_return"]


def test_an_action_moves_the_tip_5_mm_and_earns_its_share_of_the_distance():
    env = gymnasium.make(PEG)
    before, _ = env.reset(seed=1)
    after, reward, *_ = env.step(np.float32([1, -0.5, -1]))
    np.testing.assert_allclose((after - before)[3:] * 100, [5, -2.5, -5], atol=0.01)
    first, second = np.linalg.norm(before[:3]), np.linalg.norm(after[:3])
    assert reward == pytest.approx((first - second) / first, abs=1e-5)


def test_time_only_cuts_an_episode_off_and_success_does_not_end_it():
    (env := gymnasium.make(PEG)).reset(seed=0)
    steps = until_it_ends(env, env.unwrapped.scripted_action)
    assert len(steps) == 101
    assert steps[-1][1:] == (pytest.approx(1), False, True, {"is_success": True, "touched": False})


@pytest.mark.parametrize(("aside", "height"), [(2.8, 10), (3.4, 50), (20, 50), (70, 0)])
def test_where_a_falling_peg_touches(aside, height):
    """In mm: within the clearance it reaches the hole's floor, and else the block or the table."""
    (env := gymnasium.make(PEG).unwrapped).reset(seed=0)

    def act():
        way = (env.way_to_goal[:2] + np.array([aside, 0]) / 1000) / 0.005
        return [*way.clip(-1, 1), -1.0 * (np.abs(way).max() < 0.01)]

    _, _, has_ended, _, info = until_it_ends(env, act)[-1]
    assert (has_ended, info["touched"]) == (True, True)
    assert env.data.site("tip").xpos[2] * 1000 == pytest.approx(height, abs=5.1)


UNSTABLE = """
import gymnasium, mujoco
import thinwire.recipes.robot.task
from thinwire.recipes.robot.environment import Environment
from thinwire.recipes.robot.simulator import Simulator

{}
model = mujoco.MjModel.from_xml_string(
    "<mujoco><worldbody><body><joint/><geom size='1'/></body></worldbody></mujoco>"
)
data = mujoco.MjData(model)
data.qvel = 1e30
mujoco.mj_step(model, data)
"""


@pytest.mark.parametrize(
    "making", [f"gymnasium.make({PEG!r})", "Simulator(Environment('Pendulum-v1', {}))"]
)
def test_mujocos_warnings_are_shown_and_leave_no_file(making, workdir):
    errors = run(sys.executable, "-c", UNSTABLE.format(making)).stderr
    assert "thinwire: warning: MuJoCo: Nan, Inf or huge value in QVEL" in errors
    assert not list(workdir.iterdir())


def test_too_far_ends_it():
    (env := gymnasium.make(PEG).unwrapped).reset(seed=0)
    env.data.mocap_pos[0, 0] = env._goal[0] = 1.2
    steps = until_it_ends(env, lambda: [-1, 0, 0])
    assert (steps[-1][2], steps[-1][4]["touched"]) == (True, False)
    assert np.linalg.norm(steps[-2][0][:3]) <= 8 < np.linalg.norm(steps[-1][0][:3])


@pytest.mark.usefixtures("opengl")
def test_each_reset_moves_the_block_and_changes_the_colours():
    with gymnasium.make(PEG_CAMERA) as env:
        seen = [(env.reset(seed=n)[0]["cam_image"], env.unwrapped.way_to_goal) for n in range(40)]
    pictures, ways = map(np.array, zip(*seen, strict=True))
    assert (pictures.shape[1:], pictures.dtype) == ((240, 320, 1), np.uint8)
    assert len(set(pictures[:, -1, 0, 0].tolist())) > 20
    assert (ways[:, :2].min(axis=0) < -0.08).all()
    assert 0.08 < ways[:, :2].max() <= 0.1


@pytest.mark.usefixtures("opengl")
def test_a_script_may_build_its_optimizer_after_the_camera():
    source = f"""
import gymnasium, torch, thinwire.recipes.robot.task
with gymnasium.make({PEG_CAMERA!r}) as env:
    torch.optim.Adam([torch.zeros(1, requires_grad=True)]).step()
    print(env.reset()[0]["cam_image"].any())
"""
    assert run(sys.executable, "-c", source).stdout == "True\n"


def test_without_opengl_the_error_names_the_package():
    command = ["-m", "thinwire", "robot", "evaluate", "--policy", "random", "--env", PEG_CAMERA]
    no_driver = {"MUJOCO_GL": "egl", "__EGL_VENDOR_LIBRARY_FILENAMES": "/dev/null"}
    stderr = run(sys.executable, *command, status=1, **no_driver).stderr
    assert "apt install libosmesa6" in stderr
    assert "Traceback" not in stderr


@pytest.mark.usefixtures("workdir", "opengl")
@pytest.mark.parametrize("file", ["a.mp4", "a.gif"])
def test_a_video(file):
    evaluate("--policy", "scripted", "--episodes", "2", "--video-episodes", "1", "--video", file)
    with av.open(file) as video:
        frames = [each.to_ndarray(format="gray") for each in video.decode(video=0)]
    assert (len(frames), frames[0].shape) == (101, (360, 480))
    assert np.abs(frames[0].astype(int) - frames[-1]).mean() > 1


class Mixed(gymnasium.Env):
    """It writes each observation over the last."""

    action_space = spaces.Box(np.float32([[0, -8]]), np.float32([[1, 8]]))
    observation_space = spaces.Dict(
        eye=spaces.Box(0, 255, (32, 40, 3), np.uint8),
        rest=spaces.Tuple([spaces.Discrete(3), spaces.Box(-9, 9, (1, 2))]),
    )

    def reset(self, *, seed=None, options=None):
        self.seen = {"eye": np.zeros((32, 40, 3), np.uint8), "rest": (1, np.zeros((1, 2)))}
        return self.seen, {}

    def step(self, action):
        self.seen["eye"][..., 2] += 1
        self.seen["rest"][1][:] = action
        return self.seen, 1, bool(self.seen["eye"].max() == 2), False, {}


def test_any_spaces_become_a_vector_an_image_and_actions_within_1():
    gymnasium.register("Mixed-v0", Mixed)
    with contextlib.closing(Simulator(Environment("Mixed-v0", {}))) as simulator:
        episode = simulator.play(lambda _: np.float32([1, -0.5]), 0)
    assert simulator.spaces == Spaces(vector=5, image=(3, 32, 40), actions=2)
    assert episode.observations["vector"][:2].tolist() == [[0, 1, 0, 0, 0], [0, 1, 0, 1, -4]]
    assert episode.observations["image"][:, :, 0, 0].tolist() == [[0, 0, 0], [0, 0, 1], [0, 0, 2]]
    assert (episode.is_terminal, episode.success) == (True, None)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env CartPole-v1", "TD3 needs continuous actions within bounds"),
        ("--env Pendulm-v1", "Did you mean"),
        ("--env-options clearance=3", "clearance is in metres"),
        ("--env-options colour=3", "cannot make thinwire/PegInHole-v0 colour=3"),
        ("--video a.avi", "--video takes a .mp4"),
    ],
)
def test_wrong_tasks(flags, message):
    assert message in evaluate("--policy", "random", *flags.split(), status=2).stderr
