"""Drive the arm's joints so that the peg's tip goes to a point, with the peg upright."""

from typing import Any

import mujoco
import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]

_ELBOW_UP = (-0.2, 0.3, 1.8, -0.5, -np.pi / 2, 0.0)
_DAMPING = 1e-4 * np.eye(6)
"""It keeps the joints' steps small where the arm is stretched out."""


class Kinematics:
    """It has a state of its own, which holds the angles that the servos are asked for."""

    def __init__(self, model: Any, home: Vector) -> None:
        self._model, self._data = model, mujoco.MjData(model)
        self._tip, self._jacobian = model.site("tip").id, np.zeros((6, 6))
        self._data.qpos = _ELBOW_UP
        self._update()
        self._home = self.solve(home, rounds=100)

    def go_home(self) -> Vector:
        self._data.qpos = self._home
        self._update()
        return self._home

    @property
    def tip(self) -> Vector:
        return self._data.site_xpos[self._tip]

    def solve(self, target: Vector, rounds: int = 2) -> Vector:
        """Damped least squares, from the last solution."""
        data, jacobian, error = self._data, self._jacobian, np.zeros(6)
        for _ in range(rounds):
            turn = data.site_xmat[self._tip]
            error[:3] = target - self.tip
            error[3:] = (turn[[5, 6, 1]] - turn[[7, 2, 3]]) / 2  # Towards the world's own axes.
            mujoco.mj_jacSite(self._model, data, jacobian[:3], jacobian[3:], self._tip)
            data.qpos += jacobian.T @ np.linalg.solve(jacobian @ jacobian.T + _DAMPING, error)
            self._update()
        return data.qpos.copy()

    def _update(self) -> None:
        mujoco.mj_kinematics(self._model, self._data)
        mujoco.mj_comPos(self._model, self._data)
