"""Launch a user's script, compressed if they ask."""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from thinwire.errors import UsageError
from thinwire.launch.config.options import Launch
from thinwire.launch.supervision.folder import RunFolder
from thinwire.launch.supervision.import_watchdog import watched_import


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


def run_script(launch: Launch, command: Sequence[str], name: str, *, compat: bool) -> int:
    launch.check()
    folder = RunFolder(launch.run_dir, name)
    # Torch takes seconds to import, so wrong flags are refused first.
    with watched_import(launch, folder):
        from thinwire.launch.agent import local_ranks, run_ranks
        from thinwire.sync.methods.spec import parse_method

        local_ranks(launch)
    if launch.compress is not None:
        parse_method(launch.compress)
    return run_ranks(launch, command, folder, compress_script=True, compat=compat)
