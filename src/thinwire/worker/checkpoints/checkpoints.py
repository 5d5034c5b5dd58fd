"""`Checkpoints`: when to save, what to keep, and where to resume."""

import math
import operator
import os
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal, Self

from torch import nn

from thinwire.basics import peers
from thinwire.data.loader import DataLoader
from thinwire.diagnose.finding import name_ranks
from thinwire.errors import ThinwireError, UsageError, warn
from thinwire.sync.wire import Wire
from thinwire.terminal import say
from thinwire.worker.checkpoints import saving
from thinwire.worker.checkpoints.ballot import Ballot
from thinwire.worker.checkpoints.choosing import Candidate, Survey
from thinwire.worker.checkpoints.contents import Contents
from thinwire.worker.checkpoints.gathering import gather_files
from thinwire.worker.checkpoints.objects import Objects
from thinwire.worker.checkpoints.shelf import Entry, Shelf
from thinwire.worker.checkpoints.signals import Listener
from thinwire.worker.checkpoints.weights import write_weights
from thinwire.worker.schedulers import expected_ranks

SECONDS_BETWEEN_SAVES = 600


class Checkpoints:
    """Saves and restores the objects given by keyword, with each rank's random-number state.

    Build it, and call its methods, on every rank.

    Args:
        folder: Machines may share it, or each have their own.
        every: Steps between saves. By default, it saves every 10 minutes.
        keep: How many of the newest to keep, beside the best. None keeps all.
        best: Whether the best score is the lowest or the highest.
        objects: Anything with `state_dict()` and `load_state_dict()`, or a `torch.Generator`.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        every: int | None = None,
        keep: int | None = 3,
        best: Literal["min", "max"] = "min",
        **objects: Any,
    ) -> None:
        self._every = None if every is None else _whole("every", every, least=1)
        self._keep = None if keep is None else _whole("keep", keep, least=1)
        if best not in ("min", "max"):
            raise UsageError(
                f"best is 'min' or 'max', for the score that save() takes; got {best!r}"
            )
        self._sign = 1 if best == "min" else -1
        self._objects = Objects(objects)
        if peers.place()[1] == 1 and expected_ranks() > 1:
            raise UsageError(
                "call thinwire.init() before Checkpoints, since this job has several ranks"
            )
        self._objects.require_storable()
        self._shelf = Shelf(_path(folder))
        settings = peers.gather([self._every, self._keep, best, sorted(self._objects.named)])
        if odd := [rank for rank, each in enumerate(settings) if each != settings[0]]:
            raise UsageError(
                f"ranks disagree on every, keep, best or the objects to save: rank 0 has "
                f"{settings[0]}, but rank {odd[0]} has {settings[odd[0]]}"
            )
        for loader in self._all(DataLoader):
            loader._list_bad_samples_in(self._shelf.folder)
        newest = self._shelf.as_keeper(self._newest_step_here, "list checkpoints")
        self._earliest: int = 1 + max((step for step in newest if step is not None), default=-1)
        """A save before this step would put a second run's checkpoints among the first's."""
        self._best: dict[str, Any] | None = None
        self._is_restored = False
        self._last_step: int | None = None
        self._serial, self._saved_at = 0, time.monotonic()
        self._dropped: list[str] = []
        self._ballot, self._listener = Ballot(), Listener()

    def restore(self, *, best: bool = False) -> int:
        """Load the newest checkpoint, or the best, and return its step: 0 if nothing was saved."""
        shelf = self._shelf
        survey = Survey(shelf)
        if (chosen := survey.best() if best else survey.newest()) is None:
            return 0
        entry = gather_files(shelf, chosen)
        contents = Contents(shelf.path(entry), chosen, shelf.rank, shelf.ranks)
        states: dict[str, Any] = {}
        doing = f"restore step {contents.step}"
        shelf.on_all(lambda: states.update(self._objects.read(contents)), doing)
        shelf.on_all(lambda: self._objects.load(states, contents, shelf.rank), doing)
        if not best:
            self._dropped = self._objects.left_out(contents)
            self._go_on_from(chosen, entry)
            self._warn_of_losses(survey, chosen)
        return contents.step

    def step(self, step: int, score: float | None = None) -> None:
        """Call after every step. It saves when that is due, and on SIGTERM or SIGUSR1 then exits.

        A scheduled save that fails, as on a full disk, is a warning, and training goes on.
        """
        step = self._checked(step)
        is_late = time.monotonic() - self._saved_at > SECONDS_BETWEEN_SAVES
        # The serial tells a new request from one that the last save has already met.
        request = (self._serial + 1) * (is_late and not self._every)
        number, request = self._ballot.highest(step, self._listener.received, request)
        if number:
            self.save(step, score)
            account = f"on {signal.Signals(number).name}, saved step {step} in {self._shelf.shown}"
            if self._shelf.is_keeper:
                say(f"{account}; run the same command to resume")
            self._listener.leave(number, account)
        # A script may count in tokens, or call only now and then, and so miss every multiple.
        earlier, self._last_step = step - 1 if self._last_step is None else self._last_step, step
        if step // self._every > earlier // self._every if self._every else request > self._serial:
            try:
                self.save(step, score)
            except UsageError:
                raise
            except ThinwireError as error:
                if self._shelf.is_keeper:
                    warn(f"{error}. Training goes on, and earlier checkpoints are unharmed.")

    def save(self, step: int, score: float | None = None) -> None:
        """Save now. The checkpoint with the best `score`, which is rank 0's, is always kept."""
        shelf = self._shelf
        calls: list[Any] = peers.together(lambda: [self._checked(step), _number(score)])
        (step, score), steps = calls[0], {each for each, _ in calls}
        if len(steps) > 1:
            raise UsageError(f"ranks are saving different steps: {sorted(steps)}")
        if self._dropped and shelf.is_keeper:
            warn(f"the last checkpoint held {', '.join(self._dropped)}, which this job omits.")
        if not self._is_restored:  # The script may have resumed by other means.
            self._is_restored, self._best = True, Survey(shelf).noted_best
        self._dropped, best = [], self._best
        if (
            best
            and best["step"] == step
            and score is not None
            and self._is_better(best["score"], score)
        ):
            if shelf.is_keeper:
                warn(f"step {step} is not saved again, since it is the best, and now scores worse.")
            return
        if score is not None and (not best or self._is_better(score, best["score"])):
            best = {"step": step, "score": score}
        self._serial += 1
        try:
            with self._shared_weights():  # A wire's state has its rank's own.
                saving.save(shelf, self._objects.state, step, self._serial, best)
        finally:
            self._saved_at = time.monotonic()
        self._best, self._earliest = best, step
        shelf.as_keeper(
            lambda: shelf.prune(self._keep, best["step"] if best else None), "delete old steps"
        )

    def export(self, path: str | os.PathLike[str], name: str = "model") -> None:
        """Write that model's present weights as plain safetensors. Only rank 0 writes."""
        if not isinstance(model := self._objects.named.get(name), nn.Module):
            models = [
                key for key, each in self._objects.named.items() if isinstance(each, nn.Module)
            ]
            raise UsageError(f"{name!r} is not a model here; choose from: {', '.join(models)}")
        with self._shared_weights():
            if self._shelf.rank == 0:
                write_weights(_path(path), model, {})

    def close(self) -> None:
        """Give up the folder and the signals, for a script that goes on to other work."""
        self._shelf.release()
        self._listener.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind:
            self._listener.received = 0  # The exception says more than the signal would.
        self.close()

    @contextmanager
    def _shared_weights(self) -> Iterator[None]:
        with ExitStack() as stack:
            for wire in self._all(Wire):
                stack.enter_context(wire.synced())
            yield

    def _go_on_from(self, chosen: Candidate, entry: Entry) -> None:
        shelf, manifest = self._shelf, chosen.manifest

        def tidy() -> list[int]:
            if os.access(shelf.folder, os.W_OK):
                for other in shelf.entries():
                    if other != entry and other.suffix:
                        shelf.discard(other)
                    elif other != entry and other.step >= entry.step:
                        shelf.set_aside(other)
                if entry.suffix:
                    shelf.commit(entry)
            return [each.step for each in shelf.entries()]

        held = {step for steps in shelf.as_keeper(tidy, "tidy up") for step in steps or ()}
        self._best = manifest.best if manifest.best and manifest.best["step"] in held else None
        self._is_restored, self._last_step = True, manifest.step
        self._earliest, self._serial = manifest.step, max(self._serial, manifest.serial)
        self._saved_at = time.monotonic()

    def _warn_of_losses(self, survey: Survey, chosen: Candidate) -> None:
        step = chosen.manifest.step
        passed_over = [f"step {at}: {why}" for at, why in survey.problems.items() if at > step]
        if passed_over and self._shelf.is_keeper:
            warn(
                f"resuming from step {step}, since a newer checkpoint in {self._shelf.shown} is "
                f"damaged or incomplete ({'; '.join(passed_over)}). It is renamed to unusable-*."
            )
        if chosen.lost and self._shelf.is_keeper:
            warn(
                f"no machine has the part of step {step} that {name_ranks(chosen.lost)} saved, so "
                "its unsent gradients and random-number state are lost. All else is restored."
            )

    def _is_better(self, score: float, other: float) -> bool:
        return self._sign * score < self._sign * other

    def _checked(self, step: int) -> int:
        if (step := _whole("the step", step, least=0)) < self._earliest:
            raise UsageError(
                f"this is step {step}, but {self._shelf.shown} already holds a checkpoint that is "
                "as far or further. Count on from the newest, which restore() returns; or to "
                "start afresh or from the best, save to another folder"
            )
        return step

    def _newest_step_here(self) -> int | None:
        return max(
            (entry.step for entry in self._shelf.entries() if not entry.suffix), default=None
        )

    def _all(self, kind: type) -> list[Any]:
        return [thing for thing in self._objects.named.values() if isinstance(thing, kind)]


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
    try:
        return float(score) if score is not None and math.isfinite(score) else None
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"the score must be one number; got {score!r}") from None
