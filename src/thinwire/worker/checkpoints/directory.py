"""The checkpoint folder as one machine sees it. Ranks may or may not see the same one."""

import copy
import itertools
import os
import re
import shutil
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from thinwire.basics import files, locks
from thinwire.comm import control, membership
from thinwire.errors import ThinwireError, UsageError

T = TypeVar("T")

PARTIAL, REPLACED, DISCARDED = ".partial", ".replaced", ".discarded"
CLOSING = ".closing-"
"""How the name begins of a folder in which closing ranks leave their parts."""

_NAME = re.compile(r"step-(\d{8,19})(\.partial|\.replaced|\.discarded)?")


class Entry(NamedTuple):
    step: int
    suffix: str
    """Empty once the checkpoint is complete on every machine."""

    @property
    def name(self) -> str:
        return f"step-{self.step:08}{self.suffix}"


class CheckpointDirectory:
    """Of the ranks that share a folder, the lowest keeps it: it locks, renames and deletes."""

    def __init__(self, folder: Path) -> None:
        self.shown, self.folder = folder, folder.absolute()
        self.rank, self.ranks = membership.current().place
        self.job: str = control.together(self._create)[0]
        """Random, and the same on every rank."""
        self.on_all(self._leave_token, "write")
        seen = (other for other in range(self.rank) if self._token(other).exists())
        self.keepers: list[int] = control.gather(next(seen, self.rank))
        """For each rank, the keeper of its folder."""
        with suppress(OSError):
            self._token(self.rank).unlink()
        self.is_keeper = self.keepers[self.rank] == self.rank
        self.mates = [r for r in range(self.ranks) if self.keepers[r] == self.keepers[self.rank]]
        self._lock: locks.Lock | None = None
        self.as_keeper(self.claim, "take the lock")

    def as_keeper(self, action: Callable[[], T], doing: str) -> list[T | None]:
        return self.on_all(lambda: action() if self.is_keeper else None, doing)

    def on_all(self, action: Callable[[], T], doing: str) -> list[T]:
        def guarded() -> T:
            with self.explaining(doing):
                return action()

        return control.together(guarded)

    def within(self, name: str) -> "CheckpointDirectory":
        """A folder inside this one, which its lock covers. It need not exist yet."""
        inner = copy.copy(self)
        inner.shown, inner.folder, inner._lock = self.shown / name, self.folder / name, None
        return inner

    def release(self) -> None:
        self._lock = None

    def path(self, entry: Entry) -> Path:
        return self.folder / entry.name

    def entries(self) -> list[Entry]:
        paths = self.folder.iterdir() if self.folder.is_dir() else ()
        matches = (_NAME.fullmatch(path.name) for path in paths)
        found = {match[0]: Entry(int(match[1]), match[2] or "") for match in matches if match}
        return sorted(entry for name, entry in found.items() if entry.name == name)

    def steps(self) -> list[int]:
        """Those that are complete."""
        return [entry.step for entry in self.entries() if not entry.suffix]

    def clear_unfinished_closes(self) -> None:
        """Those of earlier jobs, in which some rank never left its part."""
        for folder in self.folder.glob(f"{CLOSING}*"):
            if self.job not in folder.name:
                shutil.rmtree(folder, ignore_errors=True)

    def begin(self, step: int) -> None:
        self.clear_unfinished_closes()
        self.discard(Entry(step, PARTIAL))
        self.path(Entry(step, PARTIAL)).mkdir(parents=True)

    def commit(self, entry: Entry) -> None:
        """A kill between the two moves leaves both, whole, where a restore will find them."""
        final, replaced = self.path(Entry(entry.step, "")), Entry(entry.step, REPLACED)
        if final.exists():
            self.discard(replaced)
            final.rename(self.path(replaced))
        self.path(entry).rename(final)
        files.flush(self.folder)

    def discard(self, entry: Entry) -> None:
        """Renamed first, so that a kill cannot leave what looks like a damaged checkpoint."""
        doomed = self.path(Entry(entry.step, DISCARDED))
        shutil.rmtree(doomed, ignore_errors=True)
        with suppress(FileNotFoundError):
            self.path(entry).rename(doomed)
        shutil.rmtree(doomed, ignore_errors=True)

    def set_aside(self, entry: Entry) -> None:
        names = (f"unusable-{entry.name}" + f"-{n}" * (n > 1) for n in itertools.count(1))
        self.path(entry).rename(next(p for name in names if not (p := self.folder / name).exists()))

    def prune(self, wanted: Container[int]) -> None:
        for entry in self.entries():
            if entry.suffix or entry.step not in wanted:
                self.discard(entry)

    def _token(self, rank: int) -> Path:
        return self.folder / f".rank-{self.job}-{rank}"

    def _leave_token(self) -> None:
        """Ranks that see each other's share the folder. One that is read-only can be restored."""
        if self.ranks > 1 and os.access(self.folder, os.W_OK):
            self._token(self.rank).touch()

    def _create(self) -> str:
        if self.folder.exists() and not self.folder.is_dir():
            raise UsageError(f"{self.shown} is a file, not a folder for checkpoints")
        with self.explaining("create a folder"):
            self.folder.mkdir(parents=True, exist_ok=True)
        return os.urandom(6).hex()

    def claim(self) -> None:
        """Again before each save, since reading the lock's file, as a backup does, drops it."""
        if os.access(self.folder, os.W_OK):
            self._lock = locks.claim(self.shown)

    @contextmanager
    def explaining(self, doing: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ThinwireError(
                f"cannot {doing} in {self.shown}: {error.strerror or error}"
            ) from None
