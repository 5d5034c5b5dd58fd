"""What `thinwire run` sets up in a rank before its script starts. It must not import torch.

Scripts set CUDA_VISIBLE_DEVICES and the like ahead of `import torch`, so that import is awaited.
"""

import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

ATTEMPT_VARIABLE = "THINWIRE_ATTEMPT"
"""0 at first. Unlike torch's restart count, it also rises when another machine restarts."""

_SPEC_VARIABLE = "THINWIRE_COMPRESS"
_RECEIPT_VARIABLE = "THINWIRE_COMPRESS_RECEIPT"


def environment_for(spec: str, receipt: Path) -> dict[str, str]:
    """Variables under which Python compresses every DDP model, and creates `receipt` if so."""
    folders = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, folders)),
        _SPEC_VARIABLE: spec,
        _RECEIPT_VARIABLE: str(receipt),
    }


def prepare() -> None:
    def compress_everything() -> None:
        from thinwire.launch.discovery import Discovery

        Discovery(os.environ[_SPEC_VARIABLE], Path(os.environ[_RECEIPT_VARIABLE])).install()

    if _SPEC_VARIABLE in os.environ and _RECEIPT_VARIABLE in os.environ:
        sys.meta_path.insert(0, _AfterImport("torch", compress_everything))


class _AfterImport:
    """An import finder that finds nothing new, but calls back when one module has loaded."""

    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name = name
        self._callback = callback
        self._searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_call_back(module: ModuleType) -> None:
            execute(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                self._callback()

        spec.loader.exec_module = execute_and_call_back  # type: ignore[method-assign]
        return spec
