"""Keep a run to the data that it began on."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import thinwire
from thinwire.comm import control
from thinwire.recipes.fingerprint import Fingerprint, fingerprint_of
from thinwire.recipes.run_folder import AFRESH, move_models_aside, on_rank_0
from thinwire.worker import metrics

FORMAT = 2
"""Of the state that a recipe checkpoints as `run`."""

_ROUNDING = 1e-3
"""How far another machine or number of ranks may move a loss."""


class DataRecord:
    """What a run was trained on. It is part of the state that the run checkpoints."""

    def __init__(self, parts: Sequence[Any], folder: Path, *, may_change: bool) -> None:
        self._parts, self._folder, self._may_change = parts, folder, may_change
        self._fingerprint: Fingerprint | None = None
        self.has_changed = False
        self.is_unrecorded = False
        """Whether the checkpoint is of format 1, which has no fingerprint."""

    def state_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, "data": self._fingerprint and self._fingerprint._asdict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if (version := state.get("format", 1)) > FORMAT:
            raise thinwire.ThinwireError(f"it has format {version}; upgrade thinwire to read it")
        self.is_unrecorded = version == 1
        if state.get("data"):
            earlier = Fingerprint(**state["data"])
            self._fingerprint = fingerprint_of(self._parts, earlier)
            if self._fingerprint.content != earlier.content:
                self.note_change()

    @property
    def is_refused(self) -> bool:
        return self.has_changed and not self._may_change

    def note_change(self) -> None:
        self.has_changed = True
        if self.is_refused:
            raise self.refusal()

    def refusal(self) -> thinwire.UsageError:
        return thinwire.UsageError(
            f"{self._folder} holds a run on other data. Choose another --run-dir; or {AFRESH}; "
            "or --allow-new-data trains that run's model further, if it has steps left"
        )

    def begin(self, *, is_over: bool) -> None:
        """Call it on every rank, after the restore and before anything is written."""
        self.has_changed = any(control.gather(self.has_changed))
        if self.has_changed and is_over:
            raise self.refusal()
        if self.has_changed:
            on_rank_0(lambda: move_models_aside(self._folder))
        if not (self._fingerprint or is_over):
            self._fingerprint = fingerprint_of(self._parts)


def check_unrecorded_data(
    saved: thinwire.Checkpoints,
    data: DataRecord,
    folder: Path,
    name: str,
    loss: Callable[[], float],
) -> None:
    """Without a fingerprint, the best checkpoint must score as it did, on the held-out data.

    `name` is that loss's name in the metrics. The caller restores the newest checkpoint again.
    """
    try:
        step = saved.restore(best=True)
    except thinwire.ThinwireError:  # The run has not been judged yet, and so has left no model.
        return
    recorded = None
    with suppress(OSError, ValueError):
        lines = metrics.read_records(folder)
        recorded = {line["step"]: line[name] for line in lines if name in line}.get(step)
    recorded = control.gather(recorded)[0]
    if recorded is not None and not math.isclose(loss(), recorded, rel_tol=_ROUNDING, abs_tol=1e-6):
        data.note_change()
