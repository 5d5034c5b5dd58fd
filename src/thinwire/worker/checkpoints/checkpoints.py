"""`Checkpoints`: check the calls, and decide when to save."""

import math
import operator
import os
import signal
import sys
import time
import weakref
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from thinwire.comm import control, membership
from thinwire.errors import ThinwireError, UsageError
from thinwire.terminal import say
from thinwire.worker.checkpoints.archive import Archive
from thinwire.worker.checkpoints.directory import CheckpointDirectory
from thinwire.worker.checkpoints.retention import DIRECTIONS, Direction
from thinwire.worker.checkpoints.signals import SignalListener
from thinwire.worker.checkpoints.state.objects import Objects
from thinwire.worker.checkpoints.vote import StopVote
from thinwire.worker.checkpoints.weights import write_weights
from thinwire.worker.schedulers import expected_ranks

SECONDS_BETWEEN_SAVES = 600
_FAILURES_TO_STOP = 3
"""A disk may be full for a while, but a job that cannot save stakes ever more work."""

_latest: "weakref.WeakValueDictionary[Path, Archive]" = weakref.WeakValueDictionary()
"""The last to be built or stepped in each folder. No other may save without being asked."""


class Checkpoints:
    """Saves and restores the objects given by keyword, with each rank's random-number state.

    Build it, and call its methods, on every rank. A model's wire is saved with the model. Use it
    in a `with` statement, or call `close()`, so that the last step is saved too.

    Args:
        folder: Where the checkpoints are kept. Machines may share it, or each have their own.
        every: The number of steps between saves. By default, it saves every 10 minutes.
        keep: How many of the newest checkpoints to keep, beside the best. None keeps all.
        best: Whether the best score is the lowest, "min", or the highest, "max". Both are kept
            unless this job or an earlier one in the folder has said which.
        **objects: What to save, such as `model=model`. Each must have `state_dict()` and
            `load_state_dict()`, or be a `torch.Generator`. One that is None is left out.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        every: int | None = None,
        keep: int | None = 3,
        best: Direction | None = None,
        **objects: Any,
    ) -> None:
        self._every = None if every is None else _whole("every", every, least=1)
        keep = None if keep is None else _whole("keep", keep, least=1)
        if best not in (None, *DIRECTIONS):
            raise UsageError(
                f"best is 'min' or 'max', for the score that save() takes; got {best!r}"
            )
        self._objects = Objects(objects)
        if membership.current().size == 1 and expected_ranks() > 1:
            raise UsageError(
                "call thinwire.init() before Checkpoints, since this job has several ranks"
            )
        self._directory = CheckpointDirectory(_path(folder))
        settings = control.gather([self._every, keep, best, sorted(self._objects.named)])
        if odd := [rank for rank, each in enumerate(settings) if each != settings[0]]:
            raise UsageError(
                f"ranks disagree on every, keep, best or the objects to save: rank 0 has "
                f"{settings[0]}, but rank {odd[0]} has {settings[odd[0]]}"
            )
        for pipeline in self._objects.pipelines.values():
            pipeline.bad_samples.list_in(self._directory.folder)
        self._archive = Archive(self._directory, self._objects, keep, best)
        self._last_step: int | None = None
        self._saved_at, self._failures = time.monotonic(), 0
        self._vote, self._listener = StopVote(), SignalListener()
        self._place = self._directory.folder.resolve()
        _latest[self._place] = self._archive
        self._unclosed = weakref.finalize(
            self, _save_unclosed, self._archive, self._place, self._listener.pid
        )

    def restore(self, *, best: bool | Direction = False) -> int:
        """Load the newest checkpoint with finite weights.

        To load only the model, build `Checkpoints` with only the model.

        Args:
            best: With True, "min" or "max", load the checkpoint with the best score instead.

        Returns:
            The checkpoint's step, or 0 if nothing has been saved in the folder.
        """
        self._follow_members()
        if isinstance(best, str) and best not in DIRECTIONS:
            raise UsageError(f"best is True, 'min' or 'max'; got {best!r}")
        if best:
            return self._archive.restore_best(best if isinstance(best, str) else None)
        if (step := self._archive.restore_newest()) is None:
            return 0
        self._last_step, self._saved_at = step, time.monotonic()
        return step

    def step(self, step: int, score: float | None = None) -> None:
        """Save if that is due. Call it at the very end of every step.

        After a SIGTERM or SIGUSR1 to any rank, it saves and then exits. A save that fails, as on a
        full disk, gives a warning, and the third in a row raises an error.

        Args:
            step: The number of steps taken so far. It must be the same on every rank.
            score: A measure of these weights, of which only rank 0's counts. The weights with the
                best score are kept even if no save is due.
        """
        self._follow_members()
        step, serial = self._checked(step), self._archive.serial
        _latest[self._place] = self._archive
        is_late = time.monotonic() - self._saved_at > SECONDS_BETWEEN_SAVES
        # The serial tells a new request from one that the last save has already met.
        request = (serial + 1) * (is_late and not self._every)
        number, request = self._vote.highest(step, self._listener.received, request)
        if number:
            self.save(step, score)
            name = signal.Signals(number).name
            account = f"on {name}, saved step {step} in {self._directory.shown}"
            if self._directory.is_leader:
                say(f"{account}; run the same command to resume")
            self._listener.leave(number, account)
        # A script may count in tokens, or call only now and then, and so miss every multiple.
        earlier, self._last_step = step - 1 if self._last_step is None else self._last_step, step
        if step // self._every > earlier // self._every if self._every else request > serial:
            self._save_as_scheduled(step, score)
        is_first = self._directory.members.rank == 0
        self._archive.note_step(step, _number(score) if is_first else None)

    def save(self, step: int, score: float | None = None) -> None:
        """Save now. Training waits until the files are on disk.

        Args:
            step: The number of steps taken so far. It must be the same on every rank.
            score: A measure of these weights, of which only rank 0's counts. The checkpoint with
                the best score is always kept.
        """
        self._follow_members()
        calls: list[Any] = control.together(lambda: [self._checked(step), _number(score)])
        (step, score), steps = calls[0], {each for each, _ in calls}
        if len(steps) > 1:
            raise UsageError(f"ranks are saving different steps: {sorted(steps)}")
        try:
            self._archive.save(step, score, {})
        finally:
            self._saved_at = time.monotonic()
        self._failures = 0

    def export(self, path: str | os.PathLike[str], name: str = "model") -> None:
        """Write a model's present weights as one safetensors file. Only rank 0 writes.

        The weights have the names that the model has without wrappers such as DDP.

        Args:
            path: The file to write.
            name: The keyword under which the model was given.
        """
        if name not in (models := self._objects.models):
            raise UsageError(f"{name!r} is not a model here; choose from: {', '.join(models)}")
        with self._objects.shared_weights():
            if self._directory.members.rank == 0:
                write_weights(_path(path), models[name], {})

    def close(self) -> None:
        """Save the last step, and give up the folder and the signals. `with` calls this.

        Nothing is saved if an exception is under way.
        """
        self._close(sys.exception())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if kind:
            self._listener.received = 0  # The exception says more than the signal would.
        self._close(error)

    def _follow_members(self) -> None:
        """It communicates, so it waits for a call that every rank makes."""
        if self._directory.is_outdated:
            self._vote = StopVote()  # Each rank that stays makes its requests again.
            self._archive.follow_members()

    def _close(self, error: BaseException | None) -> None:
        is_clean = error is None or (isinstance(error, SystemExit) and not error.code)
        try:
            if self._unclosed.detach() and is_clean and os.getpid() == self._listener.pid:
                self._archive.save_on_close(waits=True)
        finally:
            self._directory.release()
            self._listener.close()

    def _save_as_scheduled(self, step: int, score: float | None) -> None:
        try:
            self.save(step, score)
        except UsageError:
            raise
        except ThinwireError as error:
            self._failures += 1
            if self._failures >= _FAILURES_TO_STOP:
                raise ThinwireError(
                    f"{error}. That makes {self._failures} failed saves in a row, so training "
                    "stops. Earlier checkpoints are unharmed"
                ) from None
            self._directory.warn(
                f"{error}. Training goes on, unless {_FAILURES_TO_STOP} saves in a row fail, "
                "and earlier checkpoints are unharmed."
            )

    def _checked(self, step: int) -> int:
        if (step := _whole("the step", step, least=0)) < self._archive.earliest:
            raise UsageError(
                f"this is step {step}, but {self._directory.shown} already holds a checkpoint that "
                "is as far or further. Count on from the newest, which restore() returns; or to "
                "start afresh or from the best, save to another folder"
            )
        return step


def _save_unclosed(archive: Archive, place: Path, pid: int) -> None:
    """When the script lets go of its `Checkpoints`, or ends. There is no caller to raise to."""
    has_crashed = hasattr(sys, "last_value")
    if not has_crashed and os.getpid() == pid and _latest.get(place) is archive:
        try:
            archive.save_on_close(waits=False)
        except ThinwireError as error:
            say(str(error), "error")


def _whole(name: str, value: Any, *, least: int) -> int:
    try:
        if least <= operator.index(value) < 2**63:
            return operator.index(value)
    except TypeError:
        pass
    raise UsageError(f"{name} must be a whole number, {least} or more; got {value!r}")


def _path(given: Any) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise UsageError(f"a path is needed; got {given!r}")
    return Path(given).expanduser()


def _number(score: Any) -> float | None:
    """A score that is not finite is no score."""
    score = score.detach() if isinstance(score, Tensor) else score
    try:
        return float(score) if score is not None and math.isfinite(score) else None
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"the score must be one number; got {score!r}") from None
