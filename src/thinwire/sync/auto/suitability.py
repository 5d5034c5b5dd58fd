"""Which candidates suit the script, from what it has been seen to do."""

from collections.abc import Iterable

from torch.optim import Optimizer

from thinwire.sync.auto import candidates
from thinwire.sync.auto.candidates import DENSE, LOCKSTEP, Candidate
from thinwire.sync.context import Context
from thinwire.sync.optimizers import groups_in
from thinwire.sync.params import ParamState
from thinwire.sync.torch_internals import exchanges_weights
from thinwire.sync.updates.local_gradients import obstacle
from thinwire.sync.updates.lockstep.optimizers import Content, content_for, unsupported


class Suitability:
    def __init__(self, context: Context, optimizers: Iterable[Optimizer] = ()) -> None:
        self._context = context
        self._families: set[str] = set()
        self._unsupported: set[str] = set()
        self._held: set[ParamState] = set()
        self._has_momentum = True
        self.content: Content = "steps"
        """What `lockstep` would send."""
        self.objection: str | None = None
        """What `lockstep` has found in the script."""
        for optimizer in optimizers:
            self.note(optimizer)

    @property
    def knows_optimizers(self) -> bool:
        return bool(self._families)

    def note(self, optimizer: Optimizer) -> None:
        if held := groups_in(optimizer, self._context.params):
            self._held.update(held)
            if name := unsupported(optimizer):
                self._unsupported.add(name)
            else:
                contents = [content_for(optimizer, group) for group in optimizer.param_groups]
                self.content = contents[0]
                self._has_momentum &= "urgent steps" not in contents
            if not exchanges_weights(optimizer):  # That wraps another, which steps too.
                self._families.add(candidates.family_of(optimizer))

    def expect(self, guess: "Suitability") -> None:
        """Take it that optimizers which have yet to step will do so."""
        self._held, self.content = self._held | guess._held, guess.content

    def reason_to_stop(self, candidate: Candidate) -> str | None:
        doubtful = [f for f in self._families if candidate not in candidates.for_families({f})]
        is_safe = candidate is DENSE or candidate in candidates.for_families(self._families)
        if not is_safe:
            name = min(doubtful, default="this optimizer")
            doubt = f"{candidate.spec} is not known to be safe with {name}"
            return f"{doubt}, so it is used only if you name it"
        if candidate is not LOCKSTEP:
            return None
        if problem := obstacle(self._context):
            return f"lockstep {problem}"
        if self._unsupported:
            return f"lockstep cannot take the steps of {min(self._unsupported)}"
        parties = self._context.channel.size
        if not candidates.lockstep_passes(has_momentum=self._has_momentum, parties=parties):
            return "on over two machines, lockstep is not known to be safe with so little momentum"
        return self.objection and f"{self.objection}, which does not suit lockstep"

    def reason_not_to_start(self, candidate: Candidate) -> str | None:
        strays = (param for param in self._context.params if param not in self._held)
        reason = self.reason_to_stop(candidate)
        if not reason and candidate is LOCKSTEP and (stray := next(strays, None)):
            return f"lockstep acts in an optimizer's step, and none holds {stray.name}"
        return reason
