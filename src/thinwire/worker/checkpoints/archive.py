"""The checkpoints of one run: add to them, prune them, and resume from them."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from thinwire.comm import control
from thinwire.diagnose.finding import name_ranks
from thinwire.errors import ThinwireError, UsageError, warn
from thinwire.worker.checkpoints.directory import CheckpointDirectory, Entry
from thinwire.worker.checkpoints.manifest import Manifest
from thinwire.worker.checkpoints.restoring.choosing import Candidate, Inventory
from thinwire.worker.checkpoints.restoring.contents import Contents
from thinwire.worker.checkpoints.restoring.transfer import transfer_files
from thinwire.worker.checkpoints.retention import DIRECTIONS, Direction, Retention, Scored, best_of
from thinwire.worker.checkpoints.saving.best_weights import BestWeights, scores_in
from thinwire.worker.checkpoints.saving.closing import ClosingWriter
from thinwire.worker.checkpoints.saving.writers import write_together
from thinwire.worker.checkpoints.state.last_step import LastStep, Unsaved
from thinwire.worker.checkpoints.state.objects import Objects


class Archive:
    """Every rank must make each call, except `note_step` and `save_on_close`."""

    def __init__(
        self,
        directory: CheckpointDirectory,
        objects: Objects,
        keep: int | None,
        best: Direction | None,
    ) -> None:
        self.directory, self._objects, self._keep, self._best = directory, objects, keep, best
        self._best_weights, self._last = BestWeights(directory, objects), LastStep(objects)
        self.serial = 0
        self._omitted: list[str] = []
        self._newest, self._retention = -1, Retention()
        self._take_over(next(iter(Inventory(directory).completed), None))
        self.earliest = self._newest + 1
        """A save before this step would put a second run's checkpoints among the first's."""

    def follow_members(self) -> None:
        self.directory.follow_members()
        self._write_best_weights()  # Another rank may keep them from here on.
        self._best_weights = BestWeights(self.directory, self._objects)

    def note_step(self, step: int, score: float | None) -> None:
        """One that is not being saved."""
        if step > self._newest:
            self._last.note(step, score)
            self._objects.wires.note_step()
        if score is not None:
            self._best_weights.offer(Scored(step, score), self._retention)

    def save(self, step: int, score: float | None, loaders: Mapping[str, Any]) -> None:
        """`loaders` has states to store in place of their present ones."""
        directory, snapshots = self.directory, []
        if step > self._newest:
            self._objects.wires.note_step()

        def take_snapshot() -> bool:
            snapshots.append(self._objects.snapshot(loaders))
            return snapshots[0].is_finite

        if omitted := ", ".join(self._omitted):
            self._omitted = []
            directory.warn(f"the last checkpoint held {omitted}, which this job omits.")
        self.serial += 1
        with self._objects.shared_weights():
            is_finite = all(directory.on_all(take_snapshot, f"save step {step}"))
            if objection := self._retention.objection_to(step, score, is_finite=is_finite):
                directory.warn(f"step {step} is not saved again, since {objection}.")
                return
            draft = self._draft(step, score, is_finite=is_finite)
            write_together(directory, snapshots.pop(), draft)
        self._retention, self._last.unsaved = draft.retention, None
        self.earliest = self._newest = step
        directory.on_leaders(lambda: self._prune(draft), "delete old steps")
        self._write_best_weights()
        self._warn_if_not_finite(draft)

    def save_on_close(self, *, waits: bool) -> None:
        """The last step, if that is unsaved. It never communicates."""
        directory, unsaved = self.directory, self._last.unsaved
        self._last.unsaved = None
        # A temporary folder may be gone, and another `Checkpoints` may have carried the run on.
        if not directory.folder.is_dir() or max(directory.steps(), default=-1) > self._newest:
            return
        change = "the job's ranks" if directory.is_outdated else ""
        if unsaved and self._last.were_weights_edited(unsaved):
            change = "the weights"
        if unsaved and not change:
            self._save_last_step(unsaved, waits=waits)
        with directory.explaining("save the best weights"):
            self._best_weights.write(self._retention)
        if unsaved and change:
            warn(
                f"step {unsaved.step} is not saved in {directory.shown}, since {change} have "
                f"changed after step({unsaved.step}). To resume from the end of training, call "
                "save() before changing them."
            )

    def _save_last_step(self, unsaved: Unsaved, *, waits: bool) -> None:
        self.serial += 1
        writer = ClosingWriter(self.directory, unsaved.step)
        with self.directory.explaining(f"save step {unsaved.step}"), self._objects.shared_weights():
            snapshot = self._objects.snapshot(self._last.loader_states(unsaved))
            draft = self._draft(unsaved.step, unsaved.score, is_finite=snapshot.is_finite)
            manifest = writer.write(snapshot, draft)
            # Other machines may never complete this step, and would then need an older one.
            if manifest and manifest.is_finite and writer.is_on_one_disk:
                self._prune(manifest)
        self._retention, self._newest = draft.retention, unsaved.step
        self._warn_if_not_finite(draft)
        if waits:
            writer.wait_for_others()

    def restore_newest(self) -> int | None:
        inventory = Inventory(self.directory)
        while chosen := inventory.newest():
            entry, contents, states = self._read(self.directory, chosen)
            # Format 1 does not say whether its weights are finite.
            if chosen.manifest.is_finite or control.least(self._objects.are_finite(states)):
                self._load(contents, states)
                self._omitted = self._objects.left_out(contents)
                self._go_on_from(chosen.manifest, entry)
                self._warn_of_losses(inventory, chosen)
                return contents.step
            inventory.note_not_finite(chosen)
        return None

    def restore_best(self, direction: Direction | None) -> int:
        directory, unsaved = self.directory, self._last.unsaved
        # A close could no longer save the last step, whose weights are about to be replaced.
        is_intact = unsaved and not self._last.were_weights_edited(unsaved)
        if control.least(bool(is_intact)) and unsaved:
            score = control.gather(unsaved.score)[0]
            self.save(unsaved.step, score, self._last.loader_states(unsaved))
        self._write_best_weights()

        whole, between = Inventory(directory), Inventory(self._best_weights.directory)
        noted = next((each.retention.scores for each in whole.completed), {})
        direction = direction or self._retention.best
        winners = {
            best_of(each, [noted.get(each), *scores_in(between)])
            for each in ([direction] if direction else DIRECTIONS)
        }
        best = _only_one(sorted(filter(None, winners), key=lambda each: each.score), directory)
        inventory = whole if best in noted.values() else between
        _, contents, states = self._read(inventory.directory, inventory.best_at(best.step))
        self._load(contents, states)
        return best.step

    def _read(
        self, source: CheckpointDirectory, chosen: Candidate
    ) -> tuple[Entry, Contents, dict[str, Any]]:
        entry, read = transfer_files(source, chosen), []

        def read_own() -> None:
            contents = Contents(source.path(entry), chosen)
            states = self._objects.read(contents, is_for_resuming=source is self.directory)
            read.append((entry, contents, states))

        source.on_all(read_own, f"restore step {entry.step}")
        return read[0]

    def _load(self, contents: Contents, states: Mapping[str, Any]) -> None:
        self._last.unsaved, doing = None, f"restore step {contents.step}"
        self.directory.on_all(lambda: self._objects.load(states, contents), doing)

    def _go_on_from(self, manifest: Manifest, entry: Entry) -> None:
        directory = self.directory

        def tidy() -> None:
            if os.access(directory.folder, os.W_OK):
                for other in directory.entries():
                    if other != entry and other.suffix:
                        directory.discard(other)
                    elif other != entry and other.step >= entry.step:
                        directory.set_aside(other)
                if entry.suffix:
                    directory.commit(entry)

        directory.on_leaders(tidy, "tidy up")
        self._take_over(manifest)
        self._retention = replace(self._retention, last_finite=manifest.step)
        self.earliest = self._newest = manifest.step
        self.serial = max(self.serial, manifest.serial)

    def _take_over(self, manifest: Manifest | None) -> None:
        listed = self.directory.on_leaders(self.directory.steps, "list checkpoints")
        held = {step for steps in listed for step in steps or ()}
        earlier = manifest.retention if manifest else Retention()
        self._newest = max(held, default=-1)
        self._retention = earlier.under(self._keep, self._best, self._newest).among(held)

    def _draft(self, step: int, score: float | None, *, is_finite: bool) -> Manifest:
        return Manifest(
            step=step,
            serial=self.serial,
            identity=f"{self.directory.job}-{step}-{self.serial}",
            ranks=self.directory.members.size,
            is_finite=is_finite,
            retention=self._retention.after(step, score, is_finite=is_finite),
            files={},
            here=[],
        )

    def _prune(self, newest: Manifest) -> None:
        self.directory.prune(newest.retention.wanted(self.directory.steps()))

    def _write_best_weights(self) -> None:
        doing = "save the best weights"
        self.directory.on_all(lambda: self._best_weights.write(self._retention), doing)

    def _warn_if_not_finite(self, saved: Manifest) -> None:
        if not saved.is_finite:
            self.directory.warn(
                f"the weights in {self.directory.shown} are not finite any more. The last "
                "checkpoint that is finite is kept, and restore() goes back to it."
            )

    def _warn_of_losses(self, inventory: Inventory, chosen: Candidate) -> None:
        step, problems = chosen.manifest.step, inventory.problems
        if passed_over := [f"step {at}: {why}" for at, why in problems.items() if at > step]:
            self.directory.warn(
                f"resuming from step {step}, since a newer checkpoint in {self.directory.shown} "
                f"cannot be used ({'; '.join(passed_over)}). It is renamed to unusable-*."
            )
        if chosen.lost:
            self.directory.warn(
                f"no machine has the part of step {step} that {name_ranks(chosen.lost)} saved, so "
                "its unsent gradients and random-number state are lost. All else is restored."
            )


def _only_one(winners: list[Scored], directory: CheckpointDirectory) -> Scored:
    if not winners:
        raise ThinwireError(
            f"{directory.shown} has no best checkpoint; `save(step, score=...)` makes one"
        )
    if len(winners) > 1:
        lowest, highest = winners
        raise UsageError(
            f"say which score is best in {directory.shown}: restore(best='min') loads step "
            f"{lowest.step}, which scored {lowest.score:g}, and restore(best='max') loads step "
            f"{highest.step}, which scored {highest.score:g}. Or give Checkpoints that best="
        )
    return winners[0]
