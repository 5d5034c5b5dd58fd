"""What the shared loop checkpoints about its run, and how it resumes one."""

import dataclasses
import math
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch

import thinwire
from thinwire.recipes.fingerprint import fingerprint_of
from thinwire.recipes.options import Training
from thinwire.recipes.resuming import AFRESH, RunState, as_json, differences
from thinwire.recipes.task import Task

WITHOUT_EFFECT = {field.name for field in dataclasses.fields(thinwire.Launch)} - {"compress"} | {
    *("fresh", "allow_new_data", "keep", "save_every", "log_every", "evaluate_every"),
    *(
        "workers",
        "max_bad",
        "compile",
        "balance",
        "cpu",
        "cuda",
        "no_epoch_checkpoints",
        "background_saves",
    ),
    # Where the data lies does not matter, since its fingerprint says what it is.
    *("files", "data", "cfgs_file", "dataset_file", "feature_root", "dur_file"),
    "densecap_references",
}
_PACE = ("keep", "save_every", "log_every", "evaluate_every", "balance", "background_saves")
"""Without effect on the model, but they decide when the ranks communicate."""
_ROUNDING = 1e-3
"""How far another machine or number of ranks may move a loss."""


class LoopState(RunState):
    """Settings that are not part of the identity may change within a run, with a note."""

    def __init__(self, job: thinwire.Job, task: Task, options: Training) -> None:
        method = thinwire.methods.family(options.spec)
        identity = {"recipe": task.recipe, "seed": options.seed, "method": method}
        identity |= task.identity or task.details
        super().__init__(identity, task.data, options.run_dir, options.allow_new_data)
        settings = options.noted_settings()
        self._settings = as_json({k: v for k, v in settings.items() if k not in WITHOUT_EFFECT})
        self._common = as_json({k: settings.get(k) for k in _PACE} | dict(task.from_folder))
        self.id: str = job.gather(secrets.token_hex(8))[0]
        self._job, self._steady_loss, self._lacks_fingerprint = job, task.steady_loss, False
        self.changes: list[str] = []
        self.losses: list[torch.Tensor] = []
        """Since the last record."""
        self.best: float | None = None
        self.best_hosts: list[str] = []
        """The machines that saved the best model."""

    @property
    def data_digest(self) -> str:
        return self._fingerprint.content if self._fingerprint else ""

    def state_dict(self) -> dict[str, Any]:
        own = {"settings": self._settings, "losses": [loss.item() for loss in self.losses]}
        for_newcomers = {"id": self.id, "common": self._common, "best_hosts": self.best_hosts}
        return {**super().state_dict(), **own, **for_newcomers, "best": self.best}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.changes = differences(state["settings"], self._settings)
        if self._job.is_joining:
            if unlike := self.changes + differences(state["common"], self._common):
                raise thinwire.UsageError("; ".join(unlike))
            if self.has_new_data:
                raise thinwire.UsageError("this machine has other data")
        self.id, self.best_hosts = state.get("id", ""), state.get("best_hosts", [])
        self.losses = [torch.tensor(loss, device=self._job.device) for loss in state["losses"]]
        self.best, self._lacks_fingerprint = state["best"], state.get("format", 1) == 1

    def resume(self, saved: thinwire.Checkpoints, evaluate: Callable[[], dict[str, float]]) -> int:
        """Format 1 has no fingerprint, so its best checkpoint must score as it did instead."""
        if self._job.is_joining:  # Within the restore, the others would wait for the fingerprint.
            self._fingerprint, self._allow_new_data = fingerprint_of(self._data), True
            return saved.restore()
        restored = self.restore(saved)
        if not self._lacks_fingerprint:
            return restored
        try:
            step, name = saved.restore(best=True), self._steady_loss
        except thinwire.ThinwireError:  # The run has not been evaluated yet, and has no model.
            return self.restore(saved)
        recorded = None
        with suppress(OSError, ValueError):
            lines = thinwire.Metrics.read(self.folder)
            recorded = {line["step"]: line[name] for line in lines if name in line}.get(step)
        if (recorded := self._job.gather(recorded)[0]) is not None:
            loss = evaluate()[name]
            if not math.isclose(loss, recorded, rel_tol=_ROUNDING, abs_tol=1e-6):
                self.note_new_data()
        return self.restore(saved)

    def begin(self, job: thinwire.Job, *, is_over: bool, why: str = "") -> None:
        super().begin(job, is_over=is_over)
        if is_over and self.changes:
            state = f"has ended: {why}. It ran" if why else "has come as far already,"
            raise thinwire.UsageError(
                f"{self.folder} holds a run that {state} with other settings "
                f"({'; '.join(self.changes)}). Choose another --run-dir; or {AFRESH}"
            )
        if self.has_new_data:
            self.best = None
            self.changes.append("the data has changed")
