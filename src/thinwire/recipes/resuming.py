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
from thinwire.basics import peers
from thinwire.launch.bootstrap import ATTEMPT_VARIABLE
from thinwire.launch.options import Launch
from thinwire.recipes import run_folder
from thinwire.recipes.options import Training
from thinwire.worker.checkpoints.shelf import Shelf

_RESTART_COUNTS = (ATTEMPT_VARIABLE, "TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")
_AFRESH = "--fresh moves that run aside and starts again"
_WITHOUT_EFFECT = {field.name for field in dataclasses.fields(Launch)} - {"compress"} | {
    *(
        "fresh",
        "keep",
        "save_every",
        "log_every",
        "evaluate_every",
        "workers",
        "max_bad",
        "compile",
    ),
    *("cpu", "cuda", "no_epoch_checkpoints"),
}


class Run:
    """`identity` may never change within a run. The other settings may, with a note."""

    def __init__(
        self, identity: Mapping[str, Any], options: Training, device: torch.device
    ) -> None:
        settings = dataclasses.asdict(options)
        self._identity, self._device = _as_json(identity), device
        self._settings = _as_json({k: v for k, v in settings.items() if k not in _WITHOUT_EFFECT})
        self.changes: list[str] = []
        self.losses: list[Tensor] = []
        """Since the last record."""
        self.seconds = 0.0
        self.best: float | None = None

    def state_dict(self) -> dict[str, Any]:
        return {
            "identity": self._identity,
            "settings": self._settings,
            "losses": [loss.item() for loss in self.losses],
            "seconds": self.seconds,
            "best": self.best,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if changed := differences(state["identity"], self._identity):
            raise thinwire.UsageError("; ".join(changed))
        self.changes = differences(state["settings"], self._settings)
        self.losses = [torch.tensor(loss, device=self._device) for loss in state["losses"]]
        self.seconds, self.best = state["seconds"], state["best"]

    def require_same_command(self, options: Training) -> None:
        if self.changes:
            raise thinwire.UsageError(
                f"{options.run_dir} holds a run that has come as far already, with other settings "
                f"({'; '.join(self.changes)}). Choose another --run-dir; or {_AFRESH}"
            )


def clear_if_asked(folder: Path, *, fresh: bool, also: Sequence[str] = ()) -> None:
    """After a restart, what lies in the folder is this very run."""
    is_first = all(os.environ.get(name, "0") == "0" for name in _RESTART_COUNTS)
    if peers.least(fresh and is_first):  # A machine that joins late counts from 0.
        shelf = Shelf(folder)
        names = [*(entry.name for entry in shelf.entries()), *also]
        shelf.as_keeper(lambda: run_folder.move_aside(folder, names), "move the run aside")


def restore(saved: thinwire.Checkpoints) -> int:
    try:
        return saved.restore()
    except thinwire.ThinwireError as error:
        raise type(error)(f"{error} Or {_AFRESH}.") from None


def _as_json(values: Mapping[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(values, default=str))


def differences(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [
        f"{name.replace('_', ' ')} was {str(then[name])[:200]}, and is now {str(value)[:200]}"
        for name, value in now.items()
        if then.get(name, value) != value
    ]
