"""Python imports this as it starts, because `thinwire run` puts its folder on PYTHONPATH.

The user's script therefore runs as a real `__main__`, with its own argv, path and tracebacks.
"""

import contextlib
import importlib
import sys
from pathlib import Path


def _start() -> None:
    folder = str(Path(__file__).parent)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    try:
        from thinwire.launch.in_rank import bootstrap
    except (ImportError, SyntaxError):  # Another environment's Python, watched from outside.
        pass
    else:
        bootstrap.prepare()

    ours = sys.modules.pop(__name__)
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module(__name__)  # The environment's own, which this one hid.
    sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    _start()
