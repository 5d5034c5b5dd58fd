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

from thinwire.comm.pipeline import Pipeline, Until
from thinwire.comm.timing import HostCopy
from thinwire.errors import warn
from thinwire.sync.context import Context
from thinwire.sync.params import Key, ParamState
from thinwire.sync.safeguards import fingerprints
from thinwire.sync.torch_internals import times_modified

_AVERAGES_TO_WARN = 20


class WeightEdits:
    def __init__(self, context: Context) -> None:
        self._context, self._params = context, context.params
        self._edited: set[ParamState] = set()
        self._fingerprints: Tensor | None = None
        self._versions: list[int] = []
        self._comparison: HostCopy | None = None
        self._averages = 0
        self._before_last_pass: set[ParamState] = set()

    def note_weights(self) -> None:
        """After a change that is an optimizer's or our own."""
        if self._params:
            self._fingerprints = fingerprints.fingerprint(self._params)
            self._versions = [times_modified(param.tensor) for param in self._params]

    def start_over(self, edited: Collection[str] = ()) -> None:
        self._edited, self._comparison = {p for p in self._params if p.name in edited}, None
        self.note_weights()

    def look(self) -> None:
        """As a backward pass begins. A GPU answers while the pass is being queued."""
        self.found()
        if self._fingerprints is not None:
            self._comparison = HostCopy(fingerprints.differs(self._fingerprints, self._params))

    def look_at_versions(self) -> None:
        """For the moment between a backward pass and its step, which is not worth a reading."""
        pairs = zip(self._params, self._versions, strict=False)
        self._edited |= {param for param, count in pairs if times_modified(param.tensor) != count}

    def found(self) -> set[ParamState]:
        """The edits on this rank that ranks have yet to agree on, as of the last look."""
        if self._comparison:
            self._before_last_pass = self._marked(self._comparison.wait())
            self._edited |= self._before_last_pass
            self._comparison = None
        return self._edited

    def share_within_party(self) -> None:
        """A machine's ranks act as one, so an edit on any of them counts on all."""
        edited = self.found()
        marks = self._context.channel.any_in_party([param in edited for param in self._params])
        self._edited = set(itertools.compress(self._params, marks))

    def present(self) -> set[ParamState]:
        """As `found`, but up to date. It leaves no trace, since the script may yet undo an edit."""
        return self.found() | self._changed()

    def surround_the_pass(self) -> bool:
        """Whether weights that were changed just before a backward pass are changed again after."""
        return bool(self._before_last_pass and self._before_last_pass & self._changed())

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Around an exchange that writes to this rank's own weights."""
        kept = {param: param.tensor.data.clone() for param in self.found()}
        yield
        for param, weights in kept.items():
            param.tensor.data.copy_(weights)

    def on_any_rank(self) -> list[ParamState]:
        """Call it on every rank. It waits for them all."""
        self.share_within_party()
        marks = torch.tensor([param in self._edited for param in self._params], dtype=torch.uint8)
        marks = marks.to(self._context.device)
        Pipeline.finish(self._context.channel.reduce(marks, dist.ReduceOp.MAX, Until.LAST_BUCKET))
        self._edited = self._marked(marks)
        return [param for param in self._params if param in self._edited]

    def average(self, params: list[ParamState]) -> None:
        """Start these afresh from the mean of the ranks' own weights. Call it on every rank."""
        for param in params:
            for tensor in param.state.values():  # What was unsent belongs to the old weights.
                tensor.zero_()
            param.state[Key.SHARED].copy_(param.tensor.data)
            self._context.channel.pool(param.flat(Key.SHARED), weighted=True)
            Pipeline.finish(self._context.channel.average(param.flat(Key.SHARED)))
            param.tensor.data.copy_(param.state[Key.SHARED])
        self._edited, self._averages = set(), self._averages + 1
        if self._averages == _AVERAGES_TO_WARN:
            warn(
                f"the script keeps changing {params[0].name} in place between steps, and each time "
                "it is sent uncompressed. A method for gradients, such as int4, may send less."
            )

    def _changed(self) -> set[ParamState]:
        if self._fingerprints is None:
            return set()
        return self._marked(fingerprints.differs(self._fingerprints, self._params))

    def _marked(self, marks: Tensor) -> set[ParamState]:
        return set(itertools.compress(self._params, marks.tolist()))
