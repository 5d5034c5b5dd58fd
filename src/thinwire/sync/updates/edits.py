"""Notice a script that changes weights in place between steps, as in pruning or `nn.init`.

Taken for an update, such a change would be compressed, decayed or given momentum. So a rank keeps
an edited parameter as it is, until all ranks replace theirs with the exact mean.
"""

import itertools
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from thinwire.errors import warn
from thinwire.sync import fingerprints
from thinwire.sync.exchange import Site
from thinwire.sync.pipeline import Pipeline, Until
from thinwire.sync.slots import SHARED, Bucket, Slot
from thinwire.sync.stopwatch import Readout
from thinwire.sync.torch_internals import times_modified

_AVERAGES_TO_WARN = 20


class Edits:
    def __init__(self, site: Site) -> None:
        self._site, self._slots = site, site.slots
        self._edited: set[Slot] = set()
        self._fingerprints: Tensor | None = None
        self._versions: list[int] = []
        self._comparison: Readout | None = None
        self._averages = 0
        self._before_last_pass: set[Slot] = set()

    def note_weights(self) -> None:
        """After a change that is an optimizer's or our own."""
        if self._slots:
            self._fingerprints = fingerprints.fingerprint(self._slots)
            self._versions = [times_modified(slot.param) for slot in self._slots]

    def start_over(self, edited: Collection[str] = ()) -> None:
        self._edited, self._comparison = {s for s in self._slots if s.name in edited}, None
        self.note_weights()

    def look(self) -> None:
        """As a backward pass begins. A GPU answers while the pass is being queued."""
        self.found()
        if self._fingerprints is not None:
            self._comparison = Readout(fingerprints.differs(self._fingerprints, self._slots))

    def look_at_versions(self) -> None:
        """For the moment between a backward pass and its step, which is not worth a reading."""
        pairs = zip(self._slots, self._versions, strict=False)
        self._edited |= {slot for slot, count in pairs if times_modified(slot.param) != count}

    def found(self) -> set[Slot]:
        """The edits on this rank that ranks have yet to agree on, as of the last look."""
        if self._comparison:
            self._before_last_pass = self._marked(self._comparison.wait())
            self._edited |= self._before_last_pass
            self._comparison = None
        return self._edited

    def share_within_party(self) -> None:
        """A machine's ranks act as one, so an edit on any of them counts on all."""
        edited = self.found()
        marks = self._site.channel.any_in_party([slot in edited for slot in self._slots])
        self._edited = set(itertools.compress(self._slots, marks))

    def surround_the_pass(self) -> bool:
        """Whether weights that were changed just before a backward pass are changed again after."""
        if not self._before_last_pass or self._fingerprints is None:
            return False
        changed = self._marked(fingerprints.differs(self._fingerprints, self._slots))
        return not changed.isdisjoint(self._before_last_pass)

    def present(self) -> set[Slot]:
        """The same, as of now. It leaves no trace, since the script may yet undo an edit."""
        if self._fingerprints is None:
            return self.found()
        return self.found() | self._marked(fingerprints.differs(self._fingerprints, self._slots))

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Around an exchange that writes to this rank's own weights."""
        kept = {slot: slot.param.data.clone() for slot in self.found()}
        yield
        for slot, weights in kept.items():
            slot.param.data.copy_(weights)

    def on_any_rank(self) -> list[Slot]:
        """Call it on every rank. It waits for them all."""
        self.share_within_party()
        marks = torch.tensor([slot in self._edited for slot in self._slots], dtype=torch.uint8)
        marks = marks.to(self._site.device)
        Pipeline.finish(self._site.channel.reduce(marks, dist.ReduceOp.MAX, Until.LAST_BUCKET))
        self._edited = self._marked(marks)
        return [slot for slot in self._slots if slot in self._edited]

    def average(self, slots: list[Slot]) -> None:
        """Start these afresh from the mean of the ranks' own weights. Call it on every rank."""
        for slot in slots:
            for tensor in slot.state.values():  # What was unsent belongs to the old weights.
                tensor.zero_()
            slot.state[SHARED].copy_(slot.param.data)
            self._site.channel.pool(Bucket(slot.flat(SHARED), {}), weighted=True)
            Pipeline.finish(self._site.channel.average(slot.flat(SHARED)))
            slot.param.data.copy_(slot.state[SHARED])
        self._edited, self._averages = set(), self._averages + 1
        if self._averages == _AVERAGES_TO_WARN:
            warn(
                f"the script keeps changing {slots[0].name} in place between steps, and each time "
                "it is sent uncompressed. A method for gradients, such as int4, may send less."
            )

    def _marked(self, marks: Tensor) -> set[Slot]:
        return set(itertools.compress(self._slots, marks.tolist()))
