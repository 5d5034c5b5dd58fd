"""MuJoCo's warnings, which it would otherwise append to MUJOCO_LOG.TXT in the current folder."""

import sys

from thinwire.console import say


def show_mujoco_warnings() -> None:
    """If MuJoCo is loaded, and the script has no handler of its own."""
    if (mujoco := sys.modules.get("mujoco")) and not mujoco.get_mju_user_warning():
        mujoco.set_mju_user_warning(lambda text: say(f"MuJoCo: {text}", "warning"))
