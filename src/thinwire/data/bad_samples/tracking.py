"""The bad samples that a loader has met, on all ranks, and the limit on them."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch.distributed import DistError

from thinwire.comm import membership
from thinwire.data.bad_samples.faults import Fault
from thinwire.data.bad_samples.listing import FaultList
from thinwire.data.ranks import store
from thinwire.diagnose.explain import BAD_SAMPLES, RUN_FOLDER_VARIABLE
from thinwire.errors import ThinwireError
from thinwire.terminal import say

_MOST_SHOWN = 10


class BadSamples:
    def __init__(self, name: str, limit: int, outcome: str) -> None:
        self._key, self._limit, self._outcome = f"bad/{name}", limit, outcome
        self.faults: dict[int | str, Fault] = {}
        self.deadly: frozenset[int | str] = frozenset()
        self._stamps: dict[int | str, list[int] | None] = {}
        self._lists: dict[Path, FaultList] = {}
        self._heard = 0
        if folder := os.environ.get(RUN_FOLDER_VARIABLE):
            self.list_in(Path(folder))

    def list_in(self, folder: Path) -> None:
        self._lists.setdefault(folder.resolve(), FaultList(folder.absolute() / BAD_SAMPLES))

    def share_as(self, name: str) -> None:
        """Begin the list in the store anew, once the ranks have met or have changed."""
        self._key, self._heard = f"bad/{name}", 0
        for fault in list(self.faults.values()):
            self._exchange(fault)

    def add(self, faults: Iterable[Fault], epoch: int) -> None:
        for fault in faults:
            is_new = fault.index not in self.faults
            lists = [each.path for each in self._lists.values() if each.add(fault, epoch)]
            if is_new:
                self._note(fault)
                self._exchange(fault)
            if (count := len(self.faults)) > self._limit:
                raise ThinwireError(self._summary(fault, lists))
            if is_new and (count <= _MOST_SHOWN or not lists or count % 100 == 0):
                # Without a list to hold it, the traceback would be lost.
                trace = fault.traceback if count <= _MOST_SHOWN and not lists else ""
                news = f"a bad sample is {self._outcome} ({count} of max_bad={self._limit})"
                say(f"{news}: {fault}\n{trace}".rstrip(), "warning")

    def to_data(self) -> list[dict[str, Any]]:
        return [
            dataclasses.asdict(fault) | {"traceback": "", "stamp": self._stamps[index]}
            for index, fault in self.faults.items()
        ]

    def load(self, entries: Iterable[Mapping[str, Any]]) -> None:
        """A file that has changed since gets another chance, and counts no more."""
        self.faults, self.deadly = {}, frozenset()
        for entry in entries:
            fault = Fault(**{key: value for key, value in entry.items() if key != "stamp"})
            if _stamp(fault) == entry["stamp"]:
                self._note(fault)
                self._exchange(fault)

    def _note(self, fault: Fault) -> None:
        self.faults[fault.index], self._stamps[fault.index] = fault, _stamp(fault)
        self.deadly |= {fault.index} if fault.is_deadly else set()

    def _exchange(self, fault: Fault) -> None:
        """Ranks tell each other only when one meets a new fault, so good data costs nothing."""
        if membership.current().size == 1:
            return
        own = dataclasses.asdict(fault)
        with contextlib.suppress(DistError):  # The store goes with rank 0, which may be done.
            while True:
                self._heard += 1
                if (entry := store.first(f"{self._key}/{self._heard}", own)) == own:
                    return
                self._note(Fault(**entry))

    def _summary(self, latest: Fault, lists: list[Path]) -> str:
        others = [fault for fault in self.faults.values() if fault.index != latest.index]
        lines = [f"cannot load {latest}"]
        if others:
            lines = [f"{len(self.faults)} samples cannot be loaded, and max_bad is {self._limit}:"]
            lines += [f"  {fault}" for fault in (latest, *others[: _MOST_SHOWN - 1])]
            lines += [f"  and {len(others) - _MOST_SHOWN + 1} more"] * (len(others) >= _MOST_SHOWN)
        listed = f" They are listed in {lists[0]}." if lists and others else ""
        advice = (
            f"Fix or remove bad samples, or allow more than {self._limit} with max_bad (--max-bad "
            f"in a recipe). `thinwire check-data` finds them all.{listed}"
        )
        return "\n".join(filter(None, [*lines, advice, latest.traceback]))


def _stamp(fault: Fault) -> list[int] | None:
    with contextlib.suppress(OSError):
        if fault.file:
            facts = Path(fault.file).stat()
            return [facts.st_size, facts.st_mtime_ns]
    return None
