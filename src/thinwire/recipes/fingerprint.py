"""Recognise a run's data by its content, wherever it lies."""

import hashlib
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_CHUNK_BYTES = 2**24


class Fingerprint(NamedTuple):
    content: str
    """A digest of the data."""
    stamps: str
    """A digest of its files' sizes and times. While that holds, they need not be read again."""


def fingerprint_of(parts: Iterable[Any], earlier: Fingerprint | None = None) -> Fingerprint:
    """Each part is a file's path, an array, or a value that JSON can hold."""
    pieces = [part if isinstance(part, Path) else _digest_of_value(part) for part in parts]
    stamps = _combined(pieces, _stamp)
    if earlier and earlier.stamps == stamps:
        return earlier
    return Fingerprint(_combined(pieces, _checksum), stamps)


def _combined(pieces: list[Path | str], describe: Callable[[Path], str]) -> str:
    total = hashlib.sha256()
    for piece in pieces:
        try:
            text = describe(piece) if isinstance(piece, Path) else piece
        except OSError:  # The loader names it, and counts it against --max-bad.
            text = "unreadable"
        total.update(f"{text}\n".encode())
    return total.hexdigest()


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _stamp(path: Path) -> str:
    """With the time of the last change, which unlike that of modification cannot be set back."""
    facts = path.stat()
    return f"{facts.st_ino} {facts.st_size} {facts.st_mtime_ns} {facts.st_ctime_ns}"


def _digest_of_value(value: Any) -> str:
    if not isinstance(value, np.ndarray):
        return hashlib.sha256(json.dumps(value).encode()).hexdigest()
    total = hashlib.sha256(f"{value.dtype}{value.shape}".encode())
    rows = max(_CHUNK_BYTES // max(value[:1].nbytes, 1), 1)
    for start in range(0, len(value), rows):
        total.update(value[start : start + rows].tobytes())
    return total.hexdigest()
