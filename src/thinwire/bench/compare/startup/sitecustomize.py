"""Python imports this as it starts, after the launcher's own, in every process under a rank."""

import contextlib
import importlib
import sys
from pathlib import Path

if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if entry != str(Path(__file__).parent)]
    with contextlib.suppress(ImportError, SyntaxError):  # Another environment's Python.
        importlib.import_module("thinwire.launch.tracing").start()
    ours = sys.modules.pop(__name__)
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module(__name__)  # The environment's own, which this one hid.
    sys.modules.setdefault(__name__, ours)
