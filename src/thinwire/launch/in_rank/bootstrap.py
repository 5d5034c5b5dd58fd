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

from thinwire.launch.in_rank import measuring
from thinwire.terminal import RANK_PROCESS_VARIABLE
from thinwire.worker import last_words
from thinwire.worker.collectives import RECORDER_VARIABLE
from thinwire.worker.heartbeat import Heartbeat
from thinwire.worker.scratch import PULSE_VARIABLE, Scratch

_SPEC_VARIABLE = "THINWIRE_COMPRESS"
_COMPAT_VARIABLE = "THINWIRE_COMPAT"
_AGENT_VARIABLE = "THINWIRE_AGENT"


def environment_for_ranks(spec: str | None, *, compat: bool = False) -> dict[str, str]:
    """Variables under which Python calls `prepare`. With a spec, it compresses every DDP model."""
    folders = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, folders)),
        _SPEC_VARIABLE: spec or "",
        _COMPAT_VARIABLE: "1" if compat else "",
        _AGENT_VARIABLE: str(os.getpid()),
        RANK_PROCESS_VARIABLE: "",
        # Torch 2.9 leaves its flight recorder off for gloo.
        RECORDER_VARIABLE: os.environ.get(RECORDER_VARIABLE, "2000"),
    }


def prepare() -> None:
    """Runs in every Python under a rank. The first is the rank itself, and the rest are helpers."""
    spec, scratch, started_in = os.environ.get(_SPEC_VARIABLE), Scratch.of_this_rank(), Path.cwd()
    start_metering = measuring.prepare(is_compressed=bool(spec))

    def after_torch() -> None:
        if scratch:
            last_words.watch_loader_workers(scratch)
        if spec:
            from thinwire.launch.in_rank.discovery import Discovery

            Discovery(spec).install(started_in)
        if start_metering:
            start_metering()

    if scratch:
        _report_to_agent(scratch)
    if scratch or start_metering:
        sys.meta_path.insert(0, _AfterImport("torch", after_torch))


def _report_to_agent(scratch: Scratch) -> None:
    last_words.answer_stack_requests(scratch)
    if os.environ.get(RANK_PROCESS_VARIABLE) in ("", str(os.getpid())):
        os.environ[RANK_PROCESS_VARIABLE] = str(os.getpid())
        last_words.record_crashes(scratch)
        Heartbeat(scratch, float(os.environ[PULSE_VARIABLE])).start()
        # Under a shell script, the exception might not end the rank, and must then be seen.
        if os.environ.get(_AGENT_VARIABLE) == str(os.getppid()):
            last_words.hand_over_tracebacks(scratch)
    if os.environ.get(_COMPAT_VARIABLE):
        from thinwire.launch.in_rank.compat import Aliases

        is_a_rank = os.environ.get(RANK_PROCESS_VARIABLE) == str(os.getpid())
        sys.meta_path.insert(0, Aliases(speaks=is_a_rank and os.environ.get("LOCAL_RANK") == "0"))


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
