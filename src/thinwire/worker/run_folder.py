"""What a trainer does to its run folder, besides saving checkpoints and metrics there."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from thinwire.basics.run_folders import move_aside
from thinwire.comm import control
from thinwire.data.bad_samples.faults import Fault
from thinwire.data.bad_samples.listing import FaultList
from thinwire.diagnose.explain import BAD_SAMPLES
from thinwire.worker import metrics
from thinwire.worker.checkpoints.directory import CheckpointDirectory
from thinwire.worker.job import restarts


def start_afresh(folder: str | os.PathLike[str], also: Iterable[str] = ()) -> None:
    """Move a run's checkpoints, metrics and list of bad samples to `folder/previous-N`.

    Call it on every rank, before `Checkpoints`. It does nothing once the job has been restarted,
    since the folder then holds this very run.

    Args:
        folder: Machines may share it, or each have their own.
        also: Globs for your own files there, which move too.
    """
    if control.least(restarts() == 0):  # A machine that joins late counts from 0.
        directory = CheckpointDirectory(Path(folder))
        # The oldest checkpoint goes first, so that a kill midway leaves a run that resumes.
        saves = [".closing-*", *(entry.name for entry in directory.entries()), "between-saves"]
        names = [*saves, *also, metrics.LINES, metrics.EVENTS, BAD_SAMPLES]
        directory.on_leaders(lambda: move_aside(folder, names), "move the run aside")


def record_bad_samples(
    folder: str | os.PathLike[str], errors: Mapping[str, str], epoch: int = 0
) -> None:
    """List samples that you have left out yourself in `bad-samples.jsonl`, beside the loaders'.

    Args:
        folder: The folder of the checkpoints.
        errors: What is wrong with each sample, by its name. None is listed twice.
        epoch: The epoch in which they were found.
    """
    listed = FaultList(Path(folder, BAD_SAMPLES))
    for name, error in errors.items():
        listed.add(Fault(index=name, file=None, error=error, traceback=""), epoch)
