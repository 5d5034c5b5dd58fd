"""Find an OpenGL that lets MuJoCo draw without a display."""

import functools
import importlib
import os
import subprocess
import sys
from contextlib import suppress

import psutil

from thinwire import ThinwireError

_PACKAGES = {"egl": "libegl1 and libgl1-mesa-dri, or the GPU's driver", "osmesa": "libosmesa6"}
_TRIAL = """
import mujoco
mujoco.set_mju_user_warning(print)
with mujoco.Renderer(mujoco.MjModel.from_xml_string("<mujoco/>"), 8, 8) as renderer:
    renderer.render()
"""
_PATIENCE_SECONDS = 40


@functools.cache
def headless_back_end() -> str:
    """Each is tried in a process of its own: one that fails spoils the next, or crashes."""
    if sys.platform == "darwin":
        return "cgl"
    # Loaded after Mesa, as by torch's first optimizer, Triton's LLVM meets Mesa's and crashes.
    with suppress(ImportError):
        importlib.import_module("triton")
    asked = os.environ.get("MUJOCO_GL", "").strip().lower()
    reasons = []
    for name in [asked] if asked in (*_PACKAGES, "glfw") else _PACKAGES:
        variables = {"MUJOCO_GL": name, **({"PYOPENGL_PLATFORM": name} if name != "glfw" else {})}
        if not (reason := _failure_under(variables)):
            os.environ.update(variables)
            return name
        reasons.append(f"  {name} needs {_PACKAGES.get(name, 'a display')}: {reason}")
    unset = f", and unset MUJOCO_GL={asked}" * (len(reasons) == 1 and asked != "osmesa")
    advice = f"On Debian or Ubuntu, run `apt install libosmesa6`{unset}."
    raise ThinwireError("\n".join(["MuJoCo cannot draw without a display here:", *reasons, advice]))


def _failure_under(variables: dict[str, str]) -> str:
    with subprocess.Popen(
        [sys.executable, "-P", "-c", _TRIAL],
        env=os.environ | variables,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    ) as trial:
        if (output := _errors_once_ended(trial)) is None:
            trial.kill()
            return f"it stood still for {_PATIENCE_SECONDS} s"
    errors = [line for line in output.splitlines() if "Error" in line and line[0] != " "]
    return "" if trial.returncode == 0 else [*errors, f"status {trial.returncode}"][0][:200]


def _errors_once_ended(trial: "subprocess.Popen[str]") -> str | None:
    """None if it hangs. On a busy machine it is slow, but goes on using the CPU."""
    used = 0.0
    while True:
        try:
            return trial.communicate(timeout=_PATIENCE_SECONDS)[1]
        except subprocess.TimeoutExpired:
            earlier, used = used, sum(psutil.Process(trial.pid).cpu_times()[:2])
            if used == earlier:
                return None
