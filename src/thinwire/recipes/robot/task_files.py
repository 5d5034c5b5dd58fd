"""What a task is made from, besides its name: the user's module, and the files in its options."""

import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path

from thinwire.recipes.robot.environment import Environment


def task_files_of(environment: Environment) -> list[Path]:
    """Those that this machine has. Nothing is imported, since only samplers need a simulator."""
    module = environment.id.rpartition(":")[0]
    named = [_file_of(module), *(value for _, value in sorted(environment.options.items()))]
    return [Path(each) for each in named if isinstance(each, str) and os.path.isfile(each)]  # noqa: PTH113


def _file_of(module: str) -> str | None:
    places, file = [str(Path.cwd()), *sys.path], None
    for name in module.split("."):
        if not (name and (spec := PathFinder.find_spec(name, places))):
            return None
        places, file = list(spec.submodule_search_locations or ()), spec.origin
    return file
