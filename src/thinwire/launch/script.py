"""Launch a user's script, compressed if they ask."""

import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from thinwire.errors import UsageError
from thinwire.launch import bootstrap
from thinwire.launch.options import Launch
from thinwire.terminal import say


def command_for(script: str, *, module: bool, no_python: bool) -> list[str]:
    if module and no_python:
        raise UsageError("-m runs a Python module, so it cannot go with --no-python")
    if no_python:
        if not shutil.which(script):
            raise UsageError(f"{script!r} is not an executable file, or a command on PATH")
        return [script]
    if not module and not Path(script).exists():
        raise UsageError(f"there is no file {script!r} in {Path.cwd()}; for a module, use -m")
    return [os.environ.get("PYTHON_EXEC", sys.executable), "-u", "-m" if module else "--", script]


def run_script(launch: Launch, command: Sequence[str]) -> int:
    launch.check()
    # Torch takes seconds to import, so wrong flags are refused first.
    from thinwire.launch.agent import run_ranks
    from thinwire.sync.spec import parse_method

    if launch.compress is None:
        return run_ranks(launch, command, {})
    parse_method(launch.compress)
    with tempfile.TemporaryDirectory(prefix="thinwire-") as folder:
        receipt = Path(folder, "found-ddp")
        status = run_ranks(launch, command, bootstrap.environment_for(launch.compress, receipt))
        if status == 0 and not receipt.exists():
            say(
                "--compress had NO EFFECT: the script trained no DistributedDataParallel model. "
                "It must run in a Python that has thinwire, and without -E, -I or -S.",
                "warning",
            )
    return status
