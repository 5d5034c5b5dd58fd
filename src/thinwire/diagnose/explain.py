"""Diagnose a log, a pipe or a run folder."""

import io
import json
import re
import sys
from pathlib import Path
from typing import IO

from thinwire.diagnose.finding import Diagnosis
from thinwire.diagnose.logs.reading import Unreadable, blocks
from thinwire.diagnose.logs.scan import Scan, Scanner
from thinwire.diagnose.logs.verdict import diagnose
from thinwire.errors import ThinwireError, UsageError

RUN_FORMAT = 1
MANIFEST = "run.json"
DIAGNOSIS = "diagnosis.json"
BAD_SAMPLES = "bad-samples.jsonl"
RUN_FOLDER_VARIABLE = "THINWIRE_RUN_DIR"
MAX_FILES = 4096

_LOG_NAME = re.compile(
    r"(\.(log|out|err)|^(stdout|stderr|output|log)(\.txt)?)(\.(\d+|gz|bz2|xz))*$"
)
_RANK_IN_PATH = re.compile(r"rank[-_.]?(\d{1,6})\b|attempt_\d+/(\d{1,6})/")


def explain(source: str) -> Diagnosis:
    scanner, path = Scanner(), Path(source)
    if source == "-":
        _read(scanner, "standard input", sys.stdin.buffer)
    elif path.is_dir():
        if stored := _stored_diagnosis(path):
            return stored
        for log in _logs_in(path):
            _read_file(scanner, log)
    elif path.exists():
        _read_file(scanner, path)
    else:
        raise UsageError(f"there is no file or folder {source!r}; `-` reads standard input")
    return diagnose(scanner.result())


def scan_text(text: bytes, rank: int | None = None) -> Scan:
    scanner = Scanner()
    scanner.read(blocks(io.BytesIO(b"\n" + text), scanner.remarks), rank)
    return scanner.result()


def attempts_in(folder: Path) -> dict[int, Path]:
    numbered = {path.name.removeprefix("attempt-"): path for path in folder.glob("attempt-*")}
    return {int(number): path for number, path in numbered.items() if number.isdecimal()}


def _read_file(scanner: Scanner, path: Path) -> None:
    match = _RANK_IN_PATH.search("/".join(path.parts[-3:]))
    with path.open("rb") as file:
        _read(scanner, str(path), file, int(match[1] or match[2]) if match else None)


def _read(scanner: Scanner, name: str, file: IO[bytes], rank: int | None = None) -> None:
    try:
        scanner.read(blocks(file, scanner.remarks), rank)
    except Unreadable as error:
        raise ThinwireError(f"cannot read {name}: {error}") from None


def _stored_diagnosis(folder: Path) -> Diagnosis | None:
    """None if it is absent or damaged, since the logs can still speak."""
    try:
        version = json.loads((folder / MANIFEST).read_bytes())["format"]
    except (OSError, ValueError, LookupError, TypeError):
        version = RUN_FORMAT
    if version != RUN_FORMAT:
        raise ThinwireError(f"{folder} has format {version!r}, not {RUN_FORMAT}; upgrade thinwire")
    try:
        return Diagnosis.from_json((folder / DIAGNOSIS).read_bytes())
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None


def _logs_in(folder: Path) -> list[Path]:
    if attempts := attempts_in(folder):
        folder = attempts[max(attempts)]
    logs = []
    for path in folder.rglob("*"):
        if _LOG_NAME.search(path.name) and path.is_file():
            logs.append(path)
        if len(logs) > MAX_FILES:
            raise UsageError(f"{folder} holds over {MAX_FILES:,} logs; give one job's folder")
    if not logs:
        raise UsageError(f"{folder} holds no {DIAGNOSIS}, and no .log, .out or .err file")
    return sorted(logs)
