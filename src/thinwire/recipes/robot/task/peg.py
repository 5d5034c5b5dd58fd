"""The Gymnasium environment, with the catalyst-rl tutorial's actions, reward and endings."""

from typing import Any, Literal

import gymnasium
import mujoco
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from thinwire import UsageError
from thinwire.recipes.robot.mujoco_warnings import show_mujoco_warnings
from thinwire.recipes.robot.task.arm import Kinematics, Vector
from thinwire.recipes.robot.task.camera import Camera
from thinwire.recipes.robot.task.scene import BLOCK_HEIGHT, scene

STRIDE = 0.005
"""How far an action of 1 moves the tip's target. This and the rest are in metres."""
GOAL_DEPTH = 0.02
NEAR = 0.01
TOO_FAR = 0.8
SPREAD = 0.1
STEPS = 101
UNIT = 0.1
"""Of the state's numbers."""

_HOME = np.array([0.55, 0.0, BLOCK_HEIGHT + 0.1])
_PHYSICS_STEPS = 10
_GREY = np.array([0.299, 0.587, 0.114], np.float32)
_LARGEST_SIDE = 2048


class PegInHole(gymnasium.Env[Any, NDArray[np.float32]]):
    """Args:
    observation: `state` is the way from the tip to the goal, and the tip's from home.
        `camera` is a grey picture of `height` by `width`, from the wrist.
    clearance: The gap all around the peg when it is in the middle of the hole.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012 - Gymnasium's.

    def __init__(
        self,
        observation: Literal["state", "camera"] = "state",
        clearance: float = 0.003,
        height: int = 240,
        width: int = 320,
        render_mode: str | None = None,
    ) -> None:
        if observation not in ("state", "camera"):
            raise UsageError(f"observation is state or camera; got {observation!r}")
        if not (isinstance(clearance, float) and 0 < clearance <= 0.01):
            raise UsageError(f"clearance is in metres, above 0 and up to 0.01; got {clearance!r}")
        if not all(side in range(1, _LARGEST_SIDE + 1) for side in (height, width)):
            raise UsageError(f"height and width are whole numbers up to {_LARGEST_SIDE}")
        show_mujoco_warnings()
        self.render_mode = render_mode
        self.model = mujoco.MjModel.from_xml_string(scene(clearance))
        self.data = mujoco.MjData(self.model)
        self._arm, self._tip = Kinematics(self.model, _HOME), self.data.site("tip")
        self._goal, self._first_distance, self._steps = np.zeros(3), 1.0, 0
        self._wrist: Camera | None = None
        self._overview: Camera | None = None
        self.action_space = spaces.Box(-1, 1, (3,), np.float32)
        self.observation_space = spaces.Box(-2 * TOO_FAR / UNIT, 2 * TOO_FAR / UNIT, (6,))
        if observation == "camera":
            self._wrist = Camera(self.model, "wrist", int(height), int(width), shows_arm=False)
            image = spaces.Box(0, 255, (int(height), int(width), 1), np.uint8)
            self.observation_space = spaces.Dict(cam_image=image)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        mujoco.mj_resetData(self.model, self.data)
        self.data.qpos = self.data.ctrl = self._arm.go_home()
        place = _HOME[:2] + self.np_random.uniform(-SPREAD, SPREAD, 2)
        self.data.mocap_pos[0, :2] = place
        self.model.mat_rgba[:, :3] = self.np_random.uniform(size=(2, 3))
        mujoco.mj_forward(self.model, self.data)
        self._goal = np.append(place, BLOCK_HEIGHT - GOAL_DEPTH)
        self._first_distance, self._steps = self._distance(), 0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not np.isfinite(action).all():
            raise ValueError(f"the action is {action}")
        before = self._distance()
        self.data.ctrl = self._arm.solve(self._arm.tip + STRIDE * np.clip(action, -1, 1))
        has_touched = False
        for _ in range(_PHYSICS_STEPS):
            mujoco.mj_step(self.model, self.data)
            has_touched |= self.data.ncon > 0
        self._steps += 1
        distance = self._distance()
        reward = (before - distance) / self._first_distance + (distance < NEAR)
        has_failed = has_touched or distance > TOO_FAR
        info = {"is_success": distance < NEAR and not has_touched, "touched": has_touched}
        return self._observe(), reward, has_failed, self._steps >= STEPS and not has_failed, info

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        self._overview = self._overview or Camera(self.model, "overview", 360, 480, shows_arm=True)
        return self._overview.picture(self.data)

    def close(self) -> None:
        for camera in filter(None, (self._wrist, self._overview)):
            camera.close()
        self._wrist = self._overview = None

    @property
    def way_to_goal(self) -> Vector:
        return self._goal - self._tip.xpos

    def privileged_state(self) -> NDArray[np.float32]:
        """What the task without a camera observes. A teacher learns from it."""
        return (np.append(self.way_to_goal, self._tip.xpos - _HOME) / UNIT).astype(np.float32)

    def scripted_action(self) -> NDArray[np.float32]:
        """Hover until the peg is over the hole, and then go down."""
        way = self.way_to_goal
        if np.hypot(*way[:2]) > STRIDE / 20:
            way[2] += GOAL_DEPTH + STRIDE
        return np.clip(way / STRIDE / 2, -1, 1).astype(np.float32)

    def _distance(self) -> float:
        return float(np.linalg.norm(self.way_to_goal))

    def _observe(self) -> Any:
        if self._wrist:
            grey = (self._wrist.picture(self.data) @ _GREY).round().astype(np.uint8)
            return {"cam_image": grey[..., None]}
        return self.privileged_state()
