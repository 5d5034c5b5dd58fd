"""--reset-optimizer, --reset-lr-scheduler and --reset-dataloader, for the run in --save-dir.

They act once for each command, so that a restart, or the same command again, loses nothing.
"""

import copy
import functools
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from torch import nn

import thinwire
from thinwire.console import say
from thinwire.files import move_aside
from thinwire.recipes.files import move_run_aside
from thinwire.recipes.loop_state import WITHOUT_EFFECT
from thinwire.recipes.resuming import AFRESH, as_json, differences
from thinwire.recipes.translate.options import TranslationTraining
from thinwire.recipes.translate.saving import Saving
from thinwire.recipes.translate.schedule import Annealing
from thinwire.recipes.translate.updates import Updates

_FLAGS = ("reset_optimizer", "reset_lr_scheduler", "reset_dataloader")
_MAY_CHANGE = {"max_epoch", "max_update", "patience", "stop_time_hours", *WITHOUT_EFFECT}
_MAY_CHANGE |= {each.name for each in fields(Saving)}
"""Without making it another command."""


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
) -> Callable[[], None] | None:
    """Returns what is left to do once it is certain that the run goes on."""
    if options.fresh or options.first_weights or not any(getattr(options, n) for n in _FLAGS):
        return None  # A run from --restore-file takes only its weights anyway.
    if options.keep_going:
        raise thinwire.UsageError("with --keep-going, the --reset flags need --restore-file")
    folder = options.run_dir
    if not (is_in_place := any(job.gather(any(folder.glob("step-*"))))):
        job.on_rank_0(lambda: _require_no_other_model(options))
        if options.reset_optimizer:  # This command may have died before its first save.
            folder = _latest_moved_aside(folder)
    # Into a copy, or else the model's wire would be given what that run had left unsent.
    earlier, run = copy.deepcopy(model), _Stored()
    with thinwire.Checkpoints(folder, run=run, model=earlier, loader=updates.loader) as saved:
        step = saved.restore()
    if not step and job.rank == 0:
        say(f"{folder} holds no run to reset, so training starts from new weights")
    if not step or (is_in_place and _is_this_command(run.state["settings"], options)):
        return None
    if options.reset_dataloader:
        updates.reset()
    if not options.reset_optimizer:
        schedule.reset(plateaus=options.reset_lr_scheduler)
        move = functools.partial(move_aside, folder, ["checkpoint[0-9]*.pt"], "epochs' models")
        return functools.partial(_on_each_machine, job, move) if options.reset_dataloader else None
    if why := schedule.why_over(0):
        raise thinwire.UsageError(
            f"--reset-optimizer goes on from epoch {updates.finished + 1} of the run in "
            f"{folder}, but {why}. Raise the limit, or add --reset-dataloader; or {AFRESH}"
        )
    model.load_state_dict(earlier.state_dict())
    if job.rank == 0:
        say(f"a new run begins with the weights of step {step} in {folder}")
    _on_each_machine(job, lambda: move_run_aside(options.run_dir, "step-*", "between-saves"))
    return None


def _is_this_command(settings: Mapping[str, Any], options: TranslationTraining) -> bool:
    own = {k: v for k, v in options.noted_settings().items() if k not in _MAY_CHANGE}
    return not differences(dict.fromkeys(_FLAGS, False) | dict(settings), as_json(own))


def _require_no_other_model(options: TranslationTraining) -> None:
    """Given that no checkpoint is beside it. One from this command's own first save is none."""
    with suppress(OSError, LookupError, ValueError):
        settings = thinwire.Metrics.read(options.run_dir)[0]["settings"]
        del settings["compress"]  # The metrics spell it out in full.
        if _is_this_command(settings, options):
            return
    if models := [path for path in (options.last_file, options.model_file) if path.is_file()]:
        raise thinwire.UsageError(
            f"{options.run_dir} has no step-N folder, so its run cannot be reset. To start from "
            f"its weights, give --restore-file {models[0]} with another --save-dir; or {AFRESH}"
        )


def _latest_moved_aside(folder: Path) -> Path:
    runs = (path.parent for path in folder.glob("previous-*/step-*"))
    return max(runs, key=lambda path: (len(path.name), path.name), default=folder)


def _on_each_machine(job: thinwire.Job, action: Callable[[], object]) -> None:
    for rank, is_leader in enumerate(job.gather(job.local_rank == 0)):
        if is_leader:  # In turns, since machines may share a folder.
            job.together(action if job.rank == rank else list)
