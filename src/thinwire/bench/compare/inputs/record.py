"""What each run read on this machine, and whether all that is still the same."""

import json
import os
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from thinwire.basics.files import replacing
from thinwire.basics.run_folders import IGNORE_FILE
from thinwire.bench.compare.inputs.outputs import Outputs
from thinwire.bench.compare.inputs.trace import Trace
from thinwire.bench.compare.report.files import OWN_FILES
from thinwire.bench.compare.stored_runs import RUNS
from thinwire.bench.compare.workloads import Recipe, Workload
from thinwire.data.cache.fingerprints import Fingerprints, Kind, changed_at, hashed, names_in, stamp
from thinwire.data.cache.writes import absolute
from thinwire.diagnose.secrets import redactor

FORMAT = 1
NO_RECORD = "the record of its inputs"
"""What is said to have changed, if that is missing or damaged."""

_READ_BY_COMPILED_CODE = re.compile(
    r"(OMP|KMP|MKL|OPENBLAS|DNNL|ONEDNN|ATEN|CUDA|CUBLAS|CUDNN|NVIDIA|NCCL|GLOO|LD)_.*"
    r"|(PYTHON|(PY)?TORCH|NUMBA_|TRITON_).*|THINWIRE_KERNELS"
)
_SETUP = "setup"
"""In place of a kind: something that every run depends on, though none is seen to read it."""

Changes = dict[str, str | None]
"""What has changed for each earlier run, by its folder's name."""
Row = tuple[str, str, Any]
"""A kind, a name and a fingerprint."""


class Inputs:
    def __init__(self, out: Path, node: int, workload: Workload) -> None:
        self._out, self._workload, self._name = absolute(str(out)), workload, f"inputs-{node}.json"
        self._runs, self._fingerprints = out / RUNS, Fingerprints(os.environ)
        self.trace = self._runs / f".trace-{node}.jsonl"
        self._outputs = Outputs(self._runs / f".outputs-{node}.json")
        self._relied_on: dict[str, Row] = {}
        self._setup, self._started = _setup(), time.time_ns()
        self.note_interrupted_run()
        # Judged now, before a run rewrites anything.
        verdicts: dict[str, str | None] = {}
        self.changes: Changes = {
            path.parent.name: self._first_change(self._read(path.parent), verdicts)
            for path in self._runs.glob(f"*/{self._name}")
        }

    def note_interrupted_run(self) -> None:
        trace = Trace(self.trace, self._is_ours)
        trace.outputs = self._outputs.existing() | trace.outputs  # It may rewrite them unseen.
        trace.forget_outputs_changed_after(changed_at(stamp(str(self.trace))))
        self._outputs.add(trace)
        self.trace.unlink(missing_ok=True)

    def rely_on(self, folder: Path) -> None:
        """From here on, a change to what that run read makes `edited` say so."""
        self._relied_on |= {json.dumps(row): row for row in self._read(folder) or ()}

    def note_run(self, folder: Path) -> str | None:
        """Store what the run that has just ended read. Gives any earlier run's model among that."""
        trace, started = Trace(self.trace, self._is_ours), self._started
        trace.add_named(
            self._workload.arguments, started, is_blind=isinstance(self._workload, Recipe)
        )
        earlier = (name for _, name, _ in self._relied_on.values() if name not in self._outputs)
        trace.find_unseen_outputs(started, steady=set(map(absolute, earlier)))
        files = [(name, state) for (kind, name), state in trace.looks.items() if kind == Kind.FILE]
        inherited = [name for name, state in files if self._outputs.are_weights(state)]
        trace.condense(started)
        self._outputs.add(trace)
        hide = redactor()
        rows = [
            (kind, hide(name), self._fingerprint(kind, name, state))
            for (kind, name), state in trace.looks.items()
        ]
        rows += [(_SETUP, name, value) for name, value in self._setup.items()]
        with replacing(folder / self._name) as partial:
            partial.write_text(json.dumps({"format": FORMAT, "inputs": rows}), encoding="utf-8")
        self.trace.unlink(missing_ok=True)
        self.rely_on(folder)
        self._started = time.time_ns()
        return inherited[0] if inherited else None

    def edited(self) -> str | None:
        return self._first_change(list(self._relied_on.values()), {})

    def _fingerprint(self, kind: str, name: str, state: Any) -> Any:
        if kind == Kind.FILE:
            return self._fingerprints.with_contents(name, state)
        is_known = kind in (Kind.STATUS, Kind.LINK, Kind.FOLDER, Kind.TREE)
        return state if is_known else self._fingerprints.take(kind, name)

    def _read(self, folder: Path) -> list[Row] | None:
        try:
            record = json.loads((folder / self._name).read_bytes())
            rows = [
                (kind if kind == _SETUP else Kind(kind), str(name), state)
                for kind, name, state in record["inputs"]
            ]
            return rows if record["format"] == FORMAT else None
        except (FileNotFoundError, LookupError, TypeError, ValueError):
            return None

    def _first_change(
        self, rows: Sequence[Row] | None, verdicts: dict[str, str | None]
    ) -> str | None:
        if rows is None:
            return NO_RECORD
        for row in rows:
            if (key := json.dumps(row)) not in verdicts:
                verdicts[key] = None if self._holds(*row) else _described(*row[:2])
            if verdicts[key]:
                return verdicts[key]
        return None

    def _holds(self, kind: str, name: str, earlier: Any) -> bool:
        if kind == _SETUP:
            return self._setup.get(name) == earlier
        if kind == Kind.FOLDER:
            paths = [f"{name}/{each}" for each in set(earlier) ^ set(names_in(name))]
            return all(path in self._outputs or self._is_ours(path) for path in paths)
        is_a_stamp = kind in (Kind.FILE, Kind.STATUS)
        if is_a_stamp and self._outputs.have_replaced(name, earlier.partition("=")[0]):
            return True
        return bool(self._fingerprints.confirm(kind, name, earlier))

    def _is_ours(self, name: str) -> bool:
        path = absolute(name)
        if not path.startswith(f"{self._out}/"):
            return False
        first = path.removeprefix(f"{self._out}/").partition("/")[0]
        return first in (RUNS, *OWN_FILES, ".lock", IGNORE_FILE)


def _setup() -> dict[str, str]:
    variables = sorted(
        each for each in os.environ.items() if _READ_BY_COMPILED_CODE.fullmatch(each[0])
    )
    return {
        "the current folder": hashed(Path.cwd()),
        "Python": hashed([sys.executable, sys.version]),
        "a variable of Python's, torch's or a library under it": hashed(variables),
    }


def _described(kind: str, name: str) -> str:
    if kind == _SETUP:
        return name
    noun = {Kind.STATUS: "file", Kind.TREE: "folder"}.get(Kind(kind), kind)
    return f"the {noun} {name}".rstrip()
