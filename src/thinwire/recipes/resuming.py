"""What a recipe remembers of its own run, so that the same command carries it on."""

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import thinwire
from thinwire.comm import control
from thinwire.launch.options import Launch
from thinwire.launch.variables import ATTEMPT_VARIABLE
from thinwire.recipes import run_folder
from thinwire.recipes.data_record import DataRecord
from thinwire.recipes.options import Training
from thinwire.recipes.task import Task
from thinwire.worker.checkpoints.directory import CheckpointDirectory

_RESTART_COUNTS = (ATTEMPT_VARIABLE, "TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")
_WITHOUT_EFFECT = {field.name for field in dataclasses.fields(Launch)} - {"compress"} | {
    *("fresh", "allow_new_data", "keep", "save_every", "log_every", "evaluate_every"),
    *("workers", "max_bad", "compile", "cpu", "cuda", "no_epoch_checkpoints"),
    # Where the data lies does not matter, since its fingerprint says what it is.
    *("files", "data", "cfgs_file", "dataset_file", "feature_root", "dur_file"),
    "densecap_references",
}


class Run:
    """`identity` may never change within a run. The other settings may, with a note."""

    def __init__(self, task: Task, options: Training, device: torch.device) -> None:
        identity = {"recipe": task.recipe, "seed": options.seed, "method": options.method}
        settings = dataclasses.asdict(options)
        self._identity = _as_json({**identity, **(task.identity or task.details)})
        self._settings = _as_json({k: v for k, v in settings.items() if k not in _WITHOUT_EFFECT})
        self._device = device
        self.data = DataRecord(task.data, options.run_dir, may_change=options.allow_new_data)
        self.changes: list[str] = []
        self.losses: list[Tensor] = []
        """Since the last record."""
        self.seconds = 0.0
        self.best: float | None = None

    def state_dict(self) -> dict[str, Any]:
        return {
            **self.data.state_dict(),
            "identity": self._identity,
            "settings": self._settings,
            "losses": [loss.item() for loss in self.losses],
            "seconds": self.seconds,
            "best": self.best,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if changed := differences(state["identity"], self._identity):
            raise thinwire.UsageError("; ".join(changed))
        self.data.load_state_dict(state)
        self.changes = differences(state["settings"], self._settings)
        self.losses = [torch.tensor(loss, device=self._device) for loss in state["losses"]]
        self.seconds, self.best = state["seconds"], state["best"]

    def require_same_command(self, options: Training) -> None:
        if self.changes:
            raise thinwire.UsageError(
                f"{options.run_dir} holds a run that has come as far already, with other settings "
                f"({'; '.join(self.changes)}). Choose another --run-dir; or {run_folder.AFRESH}"
            )


def clear_if_asked(folder: Path, *, fresh: bool, also: Sequence[str] = ()) -> None:
    """After a restart, what lies in the folder is this very run."""
    is_first = all(os.environ.get(name, "0") == "0" for name in _RESTART_COUNTS)
    if control.least(fresh and is_first):  # A machine that joins late counts from 0.
        directory = CheckpointDirectory(folder)
        unfinished = sorted(path.name for path in folder.glob(".closing-*"))
        names = [
            *unfinished,
            *(entry.name for entry in directory.entries()),
            "between-saves",
            *also,
        ]
        directory.as_keeper(lambda: run_folder.move_aside(folder, names), "move the run aside")


def restore(saved: thinwire.Checkpoints, data: DataRecord) -> int:
    try:
        return saved.restore()
    except thinwire.ThinwireError as error:
        if data.is_refused:
            raise data.refusal() from None
        raise type(error)(f"{error} Or {run_folder.AFRESH}.") from None


def _as_json(values: Mapping[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(values, default=str))


def differences(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [
        f"{name.replace('_', ' ')} was {str(then[name])[:200]}, and is now {str(value)[:200]}"
        for name, value in now.items()
        if then.get(name, value) != value
    ]
