"""Pictures of a MuJoCo scene, through whichever OpenGL works without a display."""

import importlib
from typing import Any

import mujoco
import numpy as np
from numpy.typing import NDArray

from thinwire.recipes.robot.opengl import headless_back_end


class Camera:
    """MuJoCo's own renderer is tied to the back end that was chosen when it was imported."""

    def __init__(self, model: Any, name: str, height: int, width: int, *, shows_arm: bool) -> None:
        self._gl = importlib.import_module(f"mujoco.{headless_back_end()}").GLContext(width, height)
        self._gl.make_current()
        model.vis.global_.offwidth, model.vis.global_.offheight = width, height
        self._model, self._area = model, mujoco.MjrRect(0, 0, width, height)
        self._context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        self._scene, self._options = mujoco.MjvScene(model, 100), mujoco.MjvOption()
        self._options.geomgroup[1] = shows_arm
        self._camera = mujoco.MjvCamera()
        self._camera.type = mujoco.mjtCamera.mjCAMERA_FIXED
        self._camera.fixedcamid = model.camera(name).id

    def picture(self, data: Any) -> NDArray[np.uint8]:
        everything = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(
            self._model, data, self._options, None, self._camera, everything, self._scene
        )
        pixels = np.empty((self._area.height, self._area.width, 3), np.uint8)
        self._gl.make_current()
        mujoco.mjr_render(self._area, self._scene, self._context)
        mujoco.mjr_readPixels(pixels, None, self._area, self._context)
        return pixels[::-1].copy()

    def close(self) -> None:
        self._gl.make_current()
        self._context.free()
        self._gl.free()
