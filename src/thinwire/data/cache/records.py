"""What each stored result was computed from, and whether that is still so.

A result's file is never rewritten, since a process may be reading it. An item's record names the
present one.
"""

import json
import os
from contextlib import suppress
from pathlib import Path

from thinwire.basics.files import flush, replacing
from thinwire.data.cache.fingerprints import Fingerprints, Kind

Inputs = dict[tuple[str, str], str]
"""A fingerprint for each kind and name."""

_SHARED = "shared"


def result_path(home: Path, name: str) -> Path:
    return home / name[:2] / f"{name}.safetensors"


def record_path(home: Path, key: str) -> Path:
    return home / key[:2] / f"{key}.json"


def read_inputs(home: Path, key: str) -> Inputs:
    """An item's own and the shared ones, as they were recorded."""
    record = json.loads(record_path(home, key).read_text())
    rows = [*(_shared_rows(home, record["shared"]) or ()), *record["inputs"]]
    return {(kind, name): fingerprint for kind, name, fingerprint in rows}


def write_record(home: Path, key: str, result: str, inputs: Inputs, shared: str) -> None:
    rows = [[*what, fingerprint] for what, fingerprint in inputs.items()]
    with replacing(record_path(home, key)) as partial:
        partial.write_text(json.dumps({"result": result, "shared": shared, "inputs": rows}))


class SharedInputs:
    """Those of all the items that one process computes, such as a vocabulary that it loads once."""

    def __init__(self, home: Path, inputs: Inputs) -> None:
        self.name = os.urandom(8).hex()
        self._path, self._inputs = home / _SHARED / f"{self.name}.jsonl", inputs
        self._unsaved: list[list[str | None]] = [[*what, each] for what, each in inputs.items()]

    def add(self, inputs: Inputs) -> None:
        new = {what: each for what, each in inputs.items() if what not in self._inputs}
        self._inputs |= new
        self._unsaved += [[*what, each] for what, each in new.items()]

    def withdraw(self, what: tuple[str, str]) -> None:
        """For a file that turns out to be an output, such as a log."""
        del self._inputs[what]
        self._unsaved.append([*what, None])

    def without(self, inputs: Inputs) -> Inputs:
        """Those of `inputs` that are not shared."""
        return {what: each for what, each in inputs.items() if self._inputs.get(what) != each}

    def save(self) -> None:
        if self._unsaved or not self._path.exists():
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("a") as file:
                file.write(json.dumps(self._unsaved) + "\n")
            flush(self._path)
            self._unsaved = []


class Records:
    """It looks at each input once, so it serves for one pass over the items."""

    def __init__(self, home: Path, fingerprints: Fingerprints) -> None:
        self._home, self._fingerprints = home, fingerprints
        self._confirmed: dict[tuple[str, str, str], str | None] = {}
        self._shared: dict[str, bool] = {}

    def current_result(self, key: str) -> str | None:
        """None if the item must be computed, as it must if its record is damaged."""
        try:
            with open(f"{self._home}/{key[:2]}/{key}.json", "rb") as file:  # noqa: PTH123
                record = json.loads(file.read())
            result, rows = record["result"], record["inputs"]
            if not (result.isalnum() and result_path(self._home, result).stat().st_size):
                return None
            if not self._holds_shared(record["shared"]) or (now := self._confirm(rows)) is None:
                return None
        except (FileNotFoundError, AttributeError, LookupError, TypeError, ValueError):
            return None
        if list(now.values()) != [row[2] for row in rows]:
            with suppress(OSError):  # It only saves hashing a touched file again.
                write_record(self._home, key, result, now, record["shared"])
        return result

    def _holds_shared(self, name: str) -> bool:
        if name not in self._shared:
            self._shared[name] = False
            rows = _shared_rows(self._home, name)
            self._shared[name] = rows is not None and self._confirm(rows) is not None
        return self._shared[name]

    def _confirm(self, rows: list[list[str]]) -> Inputs | None:
        inputs: Inputs = {}
        for kind, name, earlier in rows:
            if (kind, name, earlier) not in self._confirmed:
                now = self._fingerprints.confirm(Kind(kind), name, earlier)
                self._confirmed[kind, name, earlier] = now
            if (now := self._confirmed[kind, name, earlier]) is None:
                return None
            inputs[kind, name] = now
        return inputs


def _shared_rows(home: Path, name: str) -> list[list[str]] | None:
    # The last line may be cut short by a kill, and then no result depends on it.
    lines = (home / _SHARED / f"{name}.jsonl").read_text().split("\n")[:-1]
    latest = {tuple(row[:2]): row for line in lines for row in json.loads(line)}
    return [row for row in latest.values() if row[2] is not None] if lines else None
