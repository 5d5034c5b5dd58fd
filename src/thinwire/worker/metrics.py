"""Training metrics, as JSON lines and TensorBoard events."""

import json
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorboardX import SummaryWriter

FORMAT = 1
LINES = "metrics.jsonl"
EVENTS = "tensorboard"


class Metrics:
    """The first line holds the format and the run's settings. Each later one holds a step."""

    def __init__(self, folder: Path, settings: Mapping[str, Any], done: int = 0) -> None:
        """Records after step `done` are from a run that was cut short, and will be made again."""
        kept = _length_up_to(folder / LINES, done)
        self._lines = (folder / LINES).open("a", encoding="utf-8", buffering=1)
        self._lines.truncate(kept)
        # An absolute path, or tensorboardX would read a name such as "s3:runs" as an address.
        self._events = SummaryWriter(
            str((folder / EVENTS).absolute()),
            flush_secs=10,
            purge_step=done + 1 if done else None,
            filename_suffix=f".{os.urandom(4).hex()}",  # A restart may come within the second.
        )
        if not kept:
            self._write_line({"format": FORMAT, "settings": settings})

    def record(self, step: int, values: Mapping[str, float]) -> None:
        # JSON has no NaN.
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}
        self._write_line({"step": step, **finite})
        for name, value in finite.items():
            if value is not None:
                self._events.add_scalar(name, value, step)

    def close(self) -> None:
        self._lines.close()
        self._events.close()

    def _write_line(self, record: Mapping[str, Any]) -> None:
        self._lines.write(json.dumps(record, default=str) + "\n")


def _length_up_to(path: Path, step: int) -> int:
    length = 0
    with suppress(FileNotFoundError, ValueError), path.open("rb") as lines:
        for line in lines:
            if not line.endswith(b"\n") or json.loads(line).get("step", 0) > step:
                break
            length += len(line)
    return length


def latest_values(folder: Path) -> dict[str, Any]:
    """Each metric as it was last recorded."""
    lines = (folder / LINES).read_text(encoding="utf-8").splitlines()
    return {name: value for line in lines for name, value in json.loads(line).items()}
