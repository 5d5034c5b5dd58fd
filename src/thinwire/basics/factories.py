"""Find what `package.module:name` stands for."""

import functools
import importlib
import sys
from pathlib import Path
from typing import Any


def import_named(name: str) -> Any:
    """The module may be in the current folder, but never stands in for an installed one."""
    module, _, attribute = name.partition(":")
    also_import_from(Path.cwd())
    return functools.reduce(getattr, attribute.split("."), importlib.import_module(module))


def also_import_from(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
