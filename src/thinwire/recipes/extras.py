"""Import what only one recipe needs, and a user's own modules."""

import importlib
import sys
from pathlib import Path
from typing import Any

from thinwire import ThinwireError


def from_extra(extra: str, module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ThinwireError(
            f'this needs {module} ({error}); run `pip install "thinwire[{extra}]"`'
        ) from None


def import_from_current_folder_too() -> None:
    """Last, so that nothing there stands in for an installed module."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
