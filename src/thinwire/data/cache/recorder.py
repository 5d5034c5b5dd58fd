"""Gather the inputs of each item while one process computes them."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import TypeVar

from thinwire.data.cache import fingerprints
from thinwire.data.cache.dependencies import BULK, Dependencies, is_same_snapshot
from thinwire.data.cache.fingerprints import Fingerprints, Kind, stamp
from thinwire.data.cache.libraries import may_read_unseen
from thinwire.data.cache.records import Inputs, SharedInputs
from thinwire.data.cache.watching import watching
from thinwire.data.cache.writes import Writes

T = TypeVar("T")


class Recorder:
    """Hooks report what Python reads. For what compiled code reads, the paths in reach stand in."""

    def __init__(self, home: Path, deps: Dependencies, named_in_settings: Collection[str]) -> None:
        self._deps, self._may_read_unseen = deps, any(map(may_read_unseen, deps.packages))
        self._fingerprints = Fingerprints(os.environ)
        self._earlier_daemons = {each.ident for each in threading.enumerate() if each.daemon}
        self._earlier_daemons.discard(threading.get_ident())
        self._stems: dict[Path, dict[str, list[str]]] = {}
        self._seen, self._writes = Inputs(), Writes()
        for function in deps.memoized:  # What it holds was read unobserved.
            function.cache_clear()
        files, folders = existing(deps.names())
        if len(files) <= BULK:
            self._guessed = self._take(files, folders if self._may_read_unseen else ())
        else:  # They are a dataset, which every worker would hash whole.
            self._guessed = self._take(files, folders, Kind.STATUS) if self._may_read_unseen else {}
        certain = self._take(*existing([*named_in_settings, *deps.open_files]))
        if not deps.words.isdisjoint(("environ", "getenv")):  # Under torch.compile, no hook runs.
            for name in filter(str.isupper, deps.words):
                if not fingerprints.differs_by_launch(name):
                    certain[Kind.VARIABLE, name] = self._fingerprints.take(Kind.VARIABLE, name)
        self._guessed = {what: each for what, each in self._guessed.items() if what not in certain}
        self.shared = SharedInputs(home, self._guessed | certain)

    def record(self, compute: Callable[[], T], names: Collection[str]) -> tuple[T, Inputs]:
        """`names` are the item's texts. Gives the result, and the inputs that are not shared."""
        files, folders = existing(names)
        named = self._take(files, ())
        if self._may_read_unseen:
            named |= self._take((each for file in files for each in self._beside(file)), folders)
        self._seen, self._writes, before = {}, Writes(), self._deps.snapshot()
        try:
            with watching(self._note):
                result = compute()
        finally:  # A failed item may have loaded something for the later ones, too.
            seen = {what: each for what, each in self._seen.items() if self._is_an_input(*what)}
            has_imported = any(name.endswith(".py") for kind, name in seen if kind == Kind.FILE)
            if has_imported or not is_same_snapshot(before, self._deps.snapshot()):
                self.shared.add({what: each for what, each in seen.items() if what[1] not in files})
            for what in self._writes.among(self._guessed):
                del self._guessed[what]
                if what not in seen:
                    self.shared.withdraw(what)
        for what in self._writes.among(named):
            del named[what]
        return result, self.shared.without(named | seen)

    def _note(self, kind: Kind, name: str) -> None:
        if kind is Kind.LIBRARY or threading.get_ident() in self._earlier_daemons:
            return
        if not self._writes.note(kind, name) or (kind, name) in self._seen:
            return
        if kind is Kind.HANDED_ON:
            self._seen = self._take(*existing([name])) | self._seen
        else:
            self._seen[kind, name] = self._fingerprints.take(kind, name)

    def _is_an_input(self, kind: str, name: str) -> bool:
        if kind == Kind.FILE:
            return not self._writes.touch(name) or stamp(name) != fingerprints.ABSENT
        return kind not in (Kind.STATUS, Kind.TREE) or not self._writes.touch(name)

    def _take(self, files: Iterable[str], folders: Iterable[str], kind: Kind = Kind.FILE) -> Inputs:
        wanted = [*((kind, name) for name in files), *((Kind.TREE, name) for name in folders)]
        return {what: self._fingerprints.take(*what) for what in wanted}

    def _beside(self, file: str) -> list[str]:
        """Such as clip.mp4, for clip.json."""
        path = Path(file)
        if path.parent not in self._stems:
            stems = self._stems[path.parent] = defaultdict(list)
            for name in fingerprints.names_in(str(path.parent)):
                stems[Path(name).stem].append(name)
        others = (name for name in self._stems[path.parent][path.stem] if name != path.name)
        return [str(path.with_name(name)) for name in others]


def existing(names: Iterable[str]) -> tuple[set[str], set[str]]:
    """The files and the folders among them, or with which they begin."""
    names = set(names)
    files = {name for name in names if fingerprints.is_a_file(stamp(name))}
    return files, {folder for name in names - files if (folder := fingerprints.data_folder(name))}
