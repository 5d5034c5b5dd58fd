"""Whether the other ranks use a loader too, and whether they hold the same data."""

import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from thinwire.comm import membership
from thinwire.data import agreement, presence, probing
from thinwire.data.indexed import Indexed
from thinwire.data.meeting import Meeting, meet
from thinwire.data.position import Plan
from thinwire.data.streamed import Streamed
from thinwire.data.workers.pool import InProcess, Pool
from thinwire.terminal import say

_built_at: Counter[str] = Counter()


@dataclass
class Team:
    site: str
    """Where and how the loader was built. One rank may build loaders that the others do not."""
    name: str
    is_own: bool
    """Whether this rank has data of its own."""
    offers: list[dict[str, Any]] = field(default_factory=list)
    """What each rank brought, once they have met."""
    is_alone: bool = False
    """Whether nobody came the last time."""
    is_noted: bool = False

    @classmethod
    def at_caller(cls, settings: str, *, is_own: bool) -> "Team":
        caller = sys._getframe(2)
        site = f"{Path(caller.f_code.co_filename).name}:{caller.f_lineno} {settings}"
        _built_at[site] += 1
        presence.report()
        return cls(site, f"{site}/{_built_at[site]}", is_own)

    def meet(self, offer: dict[str, Any], priority: int) -> Meeting | None:
        meeting = meet(self.site, {"name": self.name, **offer}, priority)
        self.is_alone = meeting is None
        return meeting

    def compare(
        self,
        meeting: Meeting,
        source: Indexed | Streamed,
        pool: Callable[[], Pool | InProcess],
        plan: Plan,
    ) -> None:
        """Find out whether each rank has its own data. All ranks come to the same end."""
        offers = meeting.offers
        if isinstance(source, Streamed) and not self.is_own:
            self.is_own = source.differs_by_rank(pool(), plan, meeting.gather)
            self._note_own("the iterable dataset begins differently on each rank")
        elif isinstance(source, Indexed) and not self.is_own:
            sizes = [each["samples"] for each in offers]
            agreement.require_one_dataset(offers, may_differ_in_size=True)
            found = probing.Likeness(some_differ=False, some_agree=True)
            if not source.order.is_distributed and None not in sizes:
                found = probing.compare(pool(), min(sizes), meeting.gather)
            # Where some samples agree, a difference in size more likely means missing files.
            agreement.require_one_dataset(offers, may_differ_in_size=not found.some_agree)
            self.is_own = found.some_differ or len(set(sizes)) > 1
            self._note_own("the dataset holds other samples on each rank")
            if not self.is_own:
                agreement.require_one_length(offers)
        self.offers, self.name = offers, meeting.key

    def note_alone(self) -> None:
        if not self.is_noted and not self.is_own:
            self.is_noted = True
            say(
                f"rank {membership.current().rank} is alone with the loader from "
                f"{self.site.split()[0]}, so it reads every sample. shard=False and even=False say "
                "so outright"
            )

    def _note_own(self, finding: str) -> None:
        if self.is_own and membership.current().rank == 0:
            say(f"{finding}, so each reads all of its own. shard=False says so outright")
