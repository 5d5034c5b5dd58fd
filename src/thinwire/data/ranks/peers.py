"""Whether the other ranks use a loader too, and whether they hold the same data."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

from thinwire.comm import membership
from thinwire.data.batches.indexed import IndexedSource
from thinwire.data.batches.iterable import IterableSource
from thinwire.data.epochs.position import Plan
from thinwire.data.ranks import checks, probing, store
from thinwire.data.ranks.rendezvous import Rendezvous, meet
from thinwire.data.workers.pool import Pool
from thinwire.terminal import say

_built_at: Counter[str] = Counter()


@dataclass
class Peers:
    site: str
    """Where and how the loader was built. One rank may build loaders that the others do not."""
    name: str
    is_own: bool
    """Whether this rank has data of its own."""
    have_met: bool = False
    most_items: int = 0
    """The length of the longest order among the ranks, where that is known."""
    is_alone: bool = False
    """Whether nobody came the last time."""
    is_noted: bool = False

    @classmethod
    def at(cls, caller: FrameType, settings: str, *, is_own: bool) -> "Peers":
        site = f"{Path(caller.f_code.co_filename).name}:{caller.f_lineno} {settings}"
        _built_at[site] += 1
        store.report()
        return cls(site, f"{site}/{_built_at[site]}", is_own)

    @property
    def line(self) -> str:
        return self.site.rpartition(" ")[0]

    def meet(self, own: dict[str, Any], priority: int) -> Rendezvous | None:
        rendezvous = meet(self.site, {"name": self.name, **own}, priority)
        self.is_alone = rendezvous is None
        return rendezvous

    def compare(
        self,
        rendezvous: Rendezvous,
        source: IndexedSource | IterableSource,
        pool: Callable[[], Pool],
        plan: Plan,
    ) -> None:
        """Find out whether each rank has its own data. All ranks come to the same end."""
        facts = rendezvous.facts
        if isinstance(source, IterableSource) and not self.is_own:
            self.is_own = source.differs_by_rank(pool(), plan, rendezvous.gather)
            self._note_own("the iterable dataset begins differently on each rank")
        elif isinstance(source, IndexedSource) and not self.is_own:
            sizes = [each["samples"] for each in facts]
            checks.require_one_dataset(facts, may_differ_in_size=True)
            found = probing.Comparison(some_differ=False, some_agree=True)
            if not source.order.is_distributed and None not in sizes:
                found = probing.compare(pool(), min(sizes), rendezvous.gather)
            # Where some samples agree, a difference in size more likely means missing files.
            checks.require_one_dataset(facts, may_differ_in_size=not found.some_agree)
            self.is_own = found.some_differ or len(set(sizes)) > 1
            self._note_own("the dataset holds other samples on each rank")
            if not self.is_own:
                checks.require_one_length(facts)
        self.have_met, self.name = True, rendezvous.key
        self.most_items = max(each["items"] or 0 for each in facts)

    def note_alone(self) -> None:
        if not self.is_noted and not self.is_own:
            self.is_noted = True
            say(
                f"rank {membership.current().rank} is alone with the loader from {self.line}, so "
                "it reads every sample. shard=False and even=False say so outright"
            )

    def _note_own(self, finding: str) -> None:
        if self.is_own and membership.current().rank == 0:
            say(f"{finding}, so each reads all of its own. shard=False says so outright")
