"""--reset-optimizer, --reset-lr-scheduler and --reset-dataloader, for the run in --save-dir.

They act once for each command, so that a restart, or the same command again, loses nothing.
"""

import copy
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

import thinwire
from thinwire.console import say
from thinwire.files import move_aside
from thinwire.recipes.files import move_run_aside
from thinwire.recipes.resuming import AFRESH, as_json, differences
from thinwire.recipes.translate.options import TranslationTraining
from thinwire.recipes.translate.schedule import Annealing
from thinwire.recipes.translate.updates import Updates

_FLAGS = ("reset_optimizer", "reset_lr_scheduler", "reset_dataloader")


@dataclass
class _Stored:
    """Takes an object's state from a checkpoint, only to look at it."""

    state: Mapping[str, Any] = field(default_factory=dict)

    def state_dict(self) -> Mapping[str, Any]:
        return self.state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.state = state


def apply_resets(
    job: thinwire.Job,
    options: TranslationTraining,
    model: nn.Module,
    updates: Updates,
    schedule: Annealing,
) -> None:
    if options.fresh or options.first_weights or not any(getattr(options, n) for n in _FLAGS):
        return  # A run from --restore-file takes only its weights anyway.
    if options.keep_going:
        raise thinwire.UsageError("with --keep-going, the --reset flags need --restore-file")
    folder = options.run_dir
    is_in_place = any(job.gather(any(folder.glob("step-*"))))
    if options.reset_optimizer and not is_in_place:
        folder = _latest_moved_aside(folder)  # This command may have died before its first save.
    # Into a copy, or else the model's wire would be given what that run had left unsent.
    earlier, run, rates = copy.deepcopy(model), _Stored(), _Stored()
    with thinwire.Checkpoints(
        folder, run=run, schedule=rates, model=earlier, loader=updates.loader
    ) as saved:
        if not (step := saved.restore()):
            return
    settings = dict.fromkeys(_FLAGS, False) | run.state["settings"]
    if is_in_place and not differences(settings, as_json(options.noted_settings())):
        return
    counted = 0
    if not options.reset_optimizer:
        schedule.load_state_dict(rates.state)
        counted = schedule.updates(updates.steps_done)
    if options.reset_dataloader:
        updates.reset()
    schedule.count_from(counted)
    if options.reset_lr_scheduler:
        schedule.forget_plateaus()
    if options.reset_optimizer:
        if why := schedule.why_over(0):
            raise thinwire.UsageError(
                f"--reset-optimizer goes on from epoch {updates.finished + 1} of the run in "
                f"{folder}, but {why}. Raise the limit, or add --reset-dataloader; or {AFRESH}"
            )
        model.load_state_dict(earlier.state_dict())
        if job.rank == 0:
            say(f"a new run begins with the weights of step {step} in {folder}")
    for rank, is_leader in enumerate(job.gather(job.local_rank == 0)):
        if is_leader:  # In turns, since machines may share a folder.
            job.together(functools.partial(_make_room, options) if job.rank == rank else list)


def _latest_moved_aside(folder: Path) -> Path:
    runs = (path.parent for path in folder.glob("previous-*/step-*"))
    return max(runs, key=lambda path: (len(path.name), path.name), default=folder)


def _make_room(options: TranslationTraining) -> None:
    if options.reset_optimizer:
        move_run_aside(options.run_dir, "step-*", "between-saves")
    elif options.reset_dataloader:
        move_aside(options.run_dir, ["checkpoint[0-9]*.pt"], "epochs' models")
