"""The run folder: logs and stacks for each attempt, and the latest diagnosis."""

import contextlib
import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from thinwire.basics.files import replacing
from thinwire.diagnose.explain import BAD_SAMPLES, DIAGNOSIS, MANIFEST, RUN_FORMAT, attempts_in
from thinwire.diagnose.finding import Diagnosis
from thinwire.diagnose.render import render
from thinwire.errors import UsageError
from thinwire.terminal import plain, takes_colour


class RunFolder:
    """Nothing is created until it is needed. A full disk costs the files, and never the report."""

    def __init__(self, chosen: Path | None, name: str) -> None:
        if chosen and chosen.exists() and not chosen.is_dir():
            raise UsageError(f"--run-dir {chosen} is a file, not a folder")
        self.path = chosen or Path(
            "thinwire-runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
        )
        self._is_default = chosen is None
        self._made_parent = False
        self._had_trouble = False
        self._attempt: Path | None = None

    def next_attempt(self) -> int:
        return max(attempts_in(self.path), default=-1) + 1

    def begin_attempt(self, number: int) -> Path:
        self._create()
        (self.path / DIAGNOSIS).unlink(missing_ok=True)  # Its own attempt's folder has a copy.
        self._attempt = self.path / f"attempt-{number}"
        self._attempt.mkdir(exist_ok=True)
        return self._attempt

    def report(self, diagnosis: Diagnosis, *closing: str, shown: bool = True) -> None:
        self._had_trouble = True
        with contextlib.suppress(OSError):
            self._create()
            for folder in filter(None, (self._attempt, self.path)):
                _write_whole(folder / DIAGNOSIS, diagnosis.to_json() + "\n")
        if not shown:
            return
        where = [f"Logs and stacks: {self._attempt}"] if self._attempt else []
        text = render(diagnosis, colour=takes_colour(sys.stderr))
        with contextlib.suppress(OSError):  # The terminal may be gone.
            sys.stderr.write("\n".join(["", text, "", *map(plain, (*closing, *where)), ""]))
            sys.stderr.flush()

    def end_well(self) -> None:
        if not self._is_default or self._had_trouble or (self.path / BAD_SAMPLES).exists():
            (self.path / DIAGNOSIS).unlink(missing_ok=True)
            return
        shutil.rmtree(self.path, ignore_errors=True)
        with contextlib.suppress(OSError):
            if self._made_parent:
                self.path.parent.rmdir()

    def _create(self) -> None:
        self._made_parent |= not self.path.parent.exists()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError:
            if not self._is_default:
                raise
            self.path = Path(tempfile.mkdtemp(prefix="thinwire-run-"))
        _write_whole(self.path / MANIFEST, json.dumps({"format": RUN_FORMAT}) + "\n")


def _write_whole(path: Path, text: str) -> None:
    """Several machines may write the same file on a shared disk."""
    with replacing(path) as partial:
        partial.write_text(text)
