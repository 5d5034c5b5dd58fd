"""Diagnose a log, a pipe or a run folder."""

import io
import json
import re
import sys
from pathlib import Path
from typing import Any

from thinwire.diagnose.causes import NO_FAILURE
from thinwire.diagnose.finding import Diagnosis
from thinwire.diagnose.logs.reading import (
    MAX_BYTES,
    TOO_LARGE,
    LogSample,
    Unreadable,
    blocks,
    open_log,
)
from thinwire.diagnose.logs.root_cause import diagnose
from thinwire.diagnose.logs.scan import Scan, Scanner
from thinwire.errors import ThinwireError, UsageError

RUN_FORMAT = 1
MANIFEST = "run.json"
DIAGNOSIS = "diagnosis.json"
BAD_SAMPLES = "bad-samples.jsonl"
RUN_FOLDER_VARIABLE = "THINWIRE_RUN_DIR"
MAX_FILES = 4096

_LOG_NAME = re.compile(
    r"(\.(log|out|err)|^(stdout|stderr|output|log)(\.txt)?)(\.(\d+|gz|bz2|xz|zst|lz4|zip))*$"
)
_RANK_IN_PATH = re.compile(r"rank[-_.]?(\d{1,6})\b|attempt_\d+/(\d{1,6})/")


def explain(source: str) -> Diagnosis:
    reader, path = _Reader(), Path(source)
    if source == "-":
        source = "standard input"
        reader.read(source, sys.stdin.buffer)
    elif path.is_dir():
        if stored := _stored_diagnosis(path):
            return stored
        for log in _logs_in(path):
            reader.read_file(log)
    elif path.exists():
        reader.read_file(path)
    else:
        raise UsageError(f"there is no file or folder {source!r}; `-` reads standard input")
    return reader.diagnosis(source)


class _Reader:
    """It finds that nothing failed only if it has understood all that it was given."""

    def __init__(self) -> None:
        self._scanner, self._is_blank = Scanner(), True
        self._doubts: list[str] = []

    def read_file(self, path: Path) -> None:
        if path.stat().st_size > MAX_BYTES:
            raise ThinwireError(f"cannot read {path}: {TOO_LARGE}")
        match = _RANK_IN_PATH.search("/".join(path.parts[-3:]))
        with open_log(path) as file:
            self.read(str(path), file, int(match[1] or match[2]) if match else None)

    def read(self, name: str, file: Any, rank: int | None = None) -> None:
        scanner, sample, damage = self._scanner, LogSample(), list[str]()
        try:
            scanner.read(sample.of(blocks(file, damage)), rank)
        except Unreadable as error:
            raise ThinwireError(f"cannot read {name}: {error}") from None
        scanner.remarks += damage + [f"{name}: {sample.doubt}"] * bool(sample.doubt)
        self._is_blank &= sample.is_blank
        doubts = [*damage, sample.doubt]
        if line := scanner.open_traceback:
            doubts.append(f"the traceback at line {line:,} is cut short, or is not plain text")
        self._doubts += [f"cannot read {name}: {doubt}" for doubt in doubts if doubt]

    def diagnosis(self, source: str) -> Diagnosis:
        diagnosis = diagnose(self._scanner.result())
        if diagnosis.cause == NO_FAILURE and self._doubts:
            raise ThinwireError(self._doubts[0])
        if self._is_blank:
            raise ThinwireError(
                f"the log in {source} is empty, so it cannot say whether the job failed. Errors go "
                "to standard error, which `2>&1` adds to a log"
            )
        return diagnosis


def scan_text(text: bytes, rank: int | None = None) -> Scan:
    scanner = Scanner()
    scanner.read(blocks(io.BytesIO(b"\n" + text), scanner.remarks), rank)
    return scanner.result()


def attempts_in(folder: Path) -> dict[int, Path]:
    numbered = {path.name.removeprefix("attempt-"): path for path in folder.glob("attempt-*")}
    return {int(number): path for number, path in numbered.items() if number.isdecimal()}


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
