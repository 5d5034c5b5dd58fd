"""Sort what a run's processes touched into its inputs and its outputs."""

import ast
import json
import re
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from thinwire.data.cache import fingerprints
from thinwire.data.cache.fingerprints import ABSENT, Kind, changed_at, is_a_file, stamp
from thinwire.data.cache.libraries import STANDARD, THINWIRE, library_at, may_read_unseen
from thinwire.data.cache.writes import Writes, absolute
from thinwire.launch.in_rank.tracing import WEIGHTS
from thinwire.worker.rank_folder import read

_MOST_FILES_LISTED = 200
"""Of one folder. If a run reads more, the folder stands for them."""
_LARGEST_CONFIG_BYTES = 2**16
_CONFIGS = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg")
_UNKNOWN = "unknown"


class Trace:
    def __init__(self, path: Path, is_ours: Callable[[str], bool]) -> None:
        """`is_ours` tells the comparison's own files."""
        self.looks: dict[tuple[str, str], Any] = {}
        """The state of each thing when the run first looked at it."""
        self.outputs: dict[str, str] = {}
        """The stamp that each had before the run, by its absolute path."""
        self.weights: list[str] = []
        self._writes, self._is_ours = Writes(), is_ours
        for line in read(path).split("\n")[:-1]:
            with suppress(ValueError):  # A rank was killed as it wrote.
                self._take(*json.loads(line))

    def _take(self, kind: str, name: str, state: Any) -> None:
        if kind == WEIGHTS:
            self.weights.append(state)
        elif not (Kind(kind).is_of_a_path and self._is_ours(name)):
            if not self._writes.note(Kind(kind), name):
                if kind in (Kind.REPLACED, Kind.ALTERED):
                    self.outputs.setdefault(absolute(name), state)
            elif (kind, name) not in ((Kind.LIBRARY, THINWIRE), (Kind.LIBRARY, STANDARD)):
                self.looks.setdefault((kind, name), state)

    def find_unseen_outputs(self, started: int, steady: Container[str]) -> None:
        """Compiled code and other programs write without notice, so times must tell.

        A change is the user's if it came after Python had read the file, or if the file is among
        the `steady` ones, which an earlier run left alone.
        """
        for (kind, name), state in self.looks.items():
            if kind not in (Kind.FILE, Kind.STATUS) or name.endswith(".py"):
                continue
            latest = state if is_a_file(self.looks.get((Kind.FILE, name), "")) else stamp(name)
            has_appeared = state == ABSENT != latest
            if (has_appeared or changed_at(latest) >= started) and absolute(name) not in steady:
                self.outputs.setdefault(absolute(name), state)

    def forget_outputs_changed_after(self, ended: int) -> None:
        self.outputs = {
            path: before
            for path, before in self.outputs.items()
            if changed_at(stamp(path)) <= ended
        }

    def add_named(self, arguments: Sequence[str], started: int, *, is_blind: bool) -> None:
        """For what compiled code reads, the paths in the command and in the source stand in."""
        files = [name for kind, name in self.looks if kind == Kind.FILE]
        sources = [name for name in files if name.endswith(".py")]
        names = {part for word in arguments for part in (word, *re.split(r"[=,]", word))}
        for file in map(Path, sources):
            texts, packages = _literals_and_imports(file)
            names |= texts | {f"{file.parent}/{text}" for text in texts}
            is_blind |= any(may_read_unseen(each) for each in packages - _packages_of(sources))
        for name in files:
            if name.endswith(_CONFIGS) and 0 < _size(name) < _LARGEST_CONFIG_BYTES:
                names.update(re.findall(r"""[^\s"',:=\[\]]+""", read(Path(name))))
        handed_on = {name for kind, name in self.looks if kind == Kind.HANDED_ON}
        self.looks = {what: each for what, each in self.looks.items() if what[0] != Kind.HANDED_ON}
        seen = set(map(absolute, files))
        for text in sorted(names | handed_on):
            name = str(Path("~").expanduser()) + text[1:] if text.startswith("~/") else text
            if "\0" in name or library_at(absolute(name)) or self._writes.touch(name):
                continue
            if is_a_file(state := stamp(name)):
                if absolute(name) not in seen and not self._is_ours(name):
                    is_output = changed_at(state) >= started
                    self.looks[Kind.FILE, name] = _UNKNOWN if is_output else state
            elif is_blind or text in handed_on:
                self._add_tree(fingerprints.data_folder(name), started)

    def condense(self, started: int) -> None:
        files = {absolute(name) for kind, name in self.looks if kind == Kind.FILE}
        counts = Counter(file.rpartition("/")[0] for file in files)
        large = [folder for folder, count in counts.items() if count > _MOST_FILES_LISTED]
        covered = {
            each for each in large if self._add_tree(fingerprints.data_folder(each), started)
        }
        for kind, name in list(self.looks):
            if kind in (Kind.FILE, Kind.STATUS):
                folder, _, last = absolute(name).rpartition("/")
                is_covered = folder in covered and not last.startswith(".")
                if is_covered or (kind == Kind.STATUS and absolute(name) in files):
                    del self.looks[kind, name]

    def _add_tree(self, folder: str | None, started: int) -> bool:
        """Unless something was written in it, which makes it a folder for outputs."""
        if not folder or self._writes.touch(folder) or self._is_ours(folder):
            return False
        if (Kind.TREE, absolute(folder)) not in self.looks:
            stamps = list(fingerprints.stamps_below(absolute(folder)))
            if any(changed_at(state) >= started for _, state in stamps):
                return False
            self.looks[Kind.TREE, absolute(folder)] = fingerprints.hashed(stamps)
        return True


def _size(name: str) -> int:
    return int(state.split()[0]) if is_a_file(state := stamp(name)) else 0


def _packages_of(sources: Sequence[str]) -> set[str]:
    return {part for file in sources for part in file.removesuffix(".py").split("/")}


def _literals_and_imports(file: Path) -> tuple[set[str], set[str]]:
    nodes: Iterator[ast.AST] = iter(())
    with suppress(OSError, SyntaxError, ValueError):
        nodes = ast.walk(ast.parse(file.read_bytes()))
    texts, modules = set(), set()
    for node in nodes:
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value:
            texts.add(node.value)
        elif isinstance(node, ast.Import):
            modules |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            modules.add(node.module)
    return texts, {module.partition(".")[0] for module in modules}
