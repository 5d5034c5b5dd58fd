"""Import what only one recipe needs."""

import importlib
from typing import Any

from thinwire.errors import ThinwireError


def from_extra(extra: str, module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ThinwireError(
            f'this needs {module} ({error}); run `pip install "thinwire[{extra}]"`'
        ) from None
