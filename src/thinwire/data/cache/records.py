"""What each stored result was computed from, and whether that is still so.

A result's file is never rewritten, since a process may be reading it. An item's record names the
present one.
"""

import functools
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from thinwire.basics.files import flush, replacing
from thinwire.data.cache.fingerprints import Fingerprints

Inputs = dict[tuple[str, str], str]
"""A fingerprint for each kind and name."""

_SHARED = "shared"
_DAMAGE = (FileNotFoundError, AttributeError, LookupError, TypeError, ValueError)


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


def current_results(home: Path, keys: Iterable[str]) -> dict[str, str]:
    """The result for each key whose record is sound and whose inputs are unchanged."""
    confirm = functools.cache(Fingerprints(os.environ).confirm)  # Items share many inputs.

    def confirmed(rows: list[list[str]]) -> Inputs | None:
        inputs: Inputs = {}
        for kind, name, earlier in rows:
            if (now := confirm(kind, name, earlier)) is None:
                return None
            inputs[kind, name] = now
        return inputs

    @functools.cache
    def shared_is_current(name: str) -> bool:
        with suppress(*_DAMAGE):
            return (rows := _shared_rows(home, name)) is not None and confirmed(rows) is not None
        return False

    results = {}
    for key in keys:
        with suppress(*_DAMAGE):
            with open(f"{home}/{key[:2]}/{key}.json", "rb") as file:  # noqa: PTH123
                record = json.loads(file.read())
            result, shared, rows = record["result"], record["shared"], record["inputs"]
            is_stored = result.isalnum() and result_path(home, result).stat().st_size
            if is_stored and shared_is_current(shared) and (now := confirmed(rows)) is not None:
                results[key] = result
                if list(now.values()) != [row[2] for row in rows]:
                    with suppress(OSError):  # It only saves hashing a touched file again.
                        write_record(home, key, result, now, shared)
    return results


def _shared_rows(home: Path, name: str) -> list[list[str]] | None:
    # The last line may be cut short by a kill, and then no result depends on it.
    lines = (home / _SHARED / f"{name}.jsonl").read_text().split("\n")[:-1]
    latest = {tuple(row[:2]): row for line in lines for row in json.loads(line)}
    return [row for row in latest.values() if row[2] is not None] if lines else None
