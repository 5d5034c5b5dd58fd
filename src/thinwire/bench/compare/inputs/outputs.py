"""The files that a comparison's runs have written outside its folder.

A run stays valid when only runs have changed such a file, and not when anything else has.
"""

import json
from contextlib import suppress
from pathlib import Path

from thinwire.basics.files import replacing
from thinwire.bench.compare.inputs.trace import Trace
from thinwire.data.cache.fingerprints import ABSENT, is_a_file, stamp
from thinwire.data.cache.writes import absolute

FORMAT = 1


class Outputs:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._stamps: dict[str, list[str]] = {}
        """Those that each file had when runs found it, and last the one that they left it with."""
        self._weights: list[str] = []
        with suppress(FileNotFoundError, LookupError, TypeError, ValueError):
            if (record := json.loads(path.read_bytes()))["format"] == FORMAT:
                self._stamps, self._weights = dict(record["stamps"]), list(record["weights"])

    def __contains__(self, name: str) -> bool:
        return absolute(name) in self._stamps

    def existing(self) -> dict[str, str]:
        """Those that are there, with the stamps that runs left them with."""
        return {path: each[-1] for path, each in self._stamps.items() if is_a_file(stamp(path))}

    def have_replaced(self, name: str, state: str) -> bool:
        """Whether runs alone have changed the file since it had that stamp."""
        return state in self._stamps.get(absolute(name), ())

    def are_weights(self, state: str) -> bool:
        return _identity(state) in self._weights

    def add(self, trace: Trace) -> None:
        for path, before in trace.outputs.items():
            self._stamps[path] = [*self._stamps.get(path, ()), before, stamp(path)]
        for (_, name), state in trace.looks.items():  # Ranks look at different moments.
            if isinstance(state, str) and absolute(name) in trace.outputs:
                self._stamps[absolute(name)].insert(0, state)
        self._weights += [_identity(state) for state in trace.weights if is_a_file(state)]
        # Files that anything else has changed are forgotten, and so are temporary ones.
        self._stamps = {
            path: [*dict.fromkeys(stamps[:-1]), stamps[-1]]
            for path, stamps in self._stamps.items()
            if stamp(path) == stamps[-1] and set(stamps) != {ABSENT}
        }
        record = {"format": FORMAT, "stamps": self._stamps, "weights": self._weights}
        with replacing(self._path) as partial:
            partial.write_text(json.dumps(record), encoding="utf-8")


def _identity(state: str) -> str:
    """The size and the time of modification, which stay when a file is renamed."""
    return " ".join(state.split()[:2])
