"""Training metrics, as JSON lines and TensorBoard events."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboardX import SummaryWriter

FORMAT = 1
LINES = "metrics.jsonl"
EVENTS = "tensorboard"


class Metrics:
    """The first line holds the format and the run's settings. Each later one holds a step."""

    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        self._lines = (folder / LINES).open("a", encoding="utf-8", buffering=1)
        # An absolute path, or tensorboardX would read a name such as "s3:runs" as an address.
        self._events = SummaryWriter(str((folder / EVENTS).absolute()), flush_secs=10)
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


def latest_values(folder: Path) -> dict[str, Any]:
    """Each metric as it was last recorded."""
    lines = (folder / LINES).read_text(encoding="utf-8").splitlines()
    return {name: value for line in lines for name, value in json.loads(line).items()}
