"""Keep the weights that scored best at a step that was not saved.

Only rank 0 need know a score, so the others cannot be asked to save. It copies its weights, and
writes them with the next checkpoint, since a save at each better score could be one at each step.
"""

from dataclasses import replace

from thinwire.worker.checkpoints.choosing import Survey
from thinwire.worker.checkpoints.directory import PARTIAL, CheckpointDirectory, Entry
from thinwire.worker.checkpoints.manifest import Manifest
from thinwire.worker.checkpoints.objects import Objects
from thinwire.worker.checkpoints.part import Part
from thinwire.worker.checkpoints.retention import Direction, Retention, Scored, best_of

_FOLDER = "between-saves"


class BetweenSaves:
    def __init__(self, directory: CheckpointDirectory, objects: Objects) -> None:
        self.directory, self._objects = directory.within(_FOLDER), objects
        self._stored = scores_in(Survey(self.directory))
        self._copies: dict[Scored, Part] = {}

    def offer(self, new: Scored, retention: Retention) -> None:
        winners = self._winners(retention, new)
        if new not in winners or new in self._winners(retention):
            return
        with self._objects.shared_weights():
            states = self._objects.state(is_for_resuming=False)
            if self._objects.are_finite(states):
                self._copies = {k: part for k, part in self._copies.items() if k in winners}
                self._copies[new] = Part(states, copies=True)

    def write(self, retention: Retention) -> None:
        """The copies that are still the best. It never communicates."""
        if not self._copies and not self._stored:
            return
        winners = self._winners(retention)
        for scored in self._copies.keys() & winners - {*retention.scores.values()}:
            self._write(scored, self._copies[scored])
            self._stored.append(scored)
        self._copies = {}
        self._stored = [
            each
            for each in self._stored
            if each in winners or each.step <= retention.protected_through
        ]
        self.directory.prune({each.step for each in self._stored})

    def _winners(self, retention: Retention, new: Scored | None = None) -> set[Scored | None]:
        def winner(direction: Direction) -> Scored | None:
            return best_of(direction, [retention.scores.get(direction), *others])

        others = [*self._stored, *self._copies, new]
        return set(map(winner, retention.directions))

    def _write(self, scored: Scored, part: Part) -> None:
        """As the checkpoint of a job of one rank."""
        directory, entry = self.directory, Entry(scored.step, PARTIAL)
        draft = Manifest(
            step=scored.step,
            serial=0,
            identity=f"{directory.job}-{scored.step}-{scored.score}",
            ranks=1,
            is_finite=True,
            retention=Retention().after(*scored, is_finite=True),
            files={},
            here=[],
        )
        try:
            directory.begin(scored.step)
            written = part.write(directory.path(entry), 0, part.tensors, writes_shared=True)
            replace(draft, files=written, here=list(written)).write(directory.path(entry))
        except OSError:
            directory.discard(entry)
            raise
        directory.commit(entry)


def scores_in(survey: Survey) -> list[Scored]:
    return [manifest.retention.scores["min"] for manifest in survey.completed]
