"""Read what `thinwire compare` wrote."""

import csv
from pathlib import Path

OUT = Path("runs/compare")
TINY_TEXT = ["text", "--steps", "6", "--layers", "1", "--width", "32", "--context", "8"]


def rows(name, out=OUT):
    with Path(out, name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def runs_made(done):
    """The runs that were started, and not reused."""
    lines = done.stderr.splitlines()
    return [line.partition("] ")[2].removesuffix(" ...") for line in lines if line.endswith("...")]
