"""Time `thinwire explain` on large logs, from the ordinary to the hostile."""

import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from thinwire.bench.benchmarks.base import Benchmark
from thinwire.errors import ThinwireError
from thinwire.recipes.options import require_positive
from thinwire.terminal import in_bytes

_TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 9, in step\n    go()\n'
_ENDING = f"\n{_TRACEBACK}RuntimeError: CUDA out of memory.\n"
_CAPITALS = b"BDHJLMPQSVXYZ"
_DISTINCT_BYTES = 8 << 20
_PEAK_AFTERWARDS = (
    "import sys; from thinwire.cli.main import main; main(sys.argv[1:]); "
    "sys.stderr.write(open('/proc/self/status').read())"
)

_KINDS: dict[str, Callable[[int, str], str]] = {
    "training lines": lambda n, _: f"[rank{n % 8}]: step {n} loss {n % 997 / 1000} lr 1e-4\n",
    "progress bars": lambda n, _: f"\r {n % 100}%|███▋      | {n}/9999999 [02:10<03:41, 3.16it/s]",
    "unique warnings": lambda _, word: f"WARNING: cannot decode /data/{word}.jpg, error ignored\n",
    "handled tracebacks": lambda _, word: f"{_TRACEBACK}KeyError: '{word}'\n",
    "tiny lines": lambda _, word: f"{word[0]}\n",
    "one line": lambda _, word: f"error.{word} ",
}


@dataclass(frozen=True)
class LogResult:
    name: str
    seconds: float
    peak_bytes: int
    cause: str
    """Each log ends in a real `gpu-oom`."""


@dataclass(frozen=True, kw_only=True)
class Explain(Benchmark):
    """Time `thinwire explain` on large logs, which are written to the temporary folder."""

    megabytes: float = 1000
    """The size of each log."""

    COLUMNS = ("", "time", "peak memory", "cause found")

    def run(self) -> list[LogResult]:
        require_positive(self, "megabytes")
        if sys.platform != "linux":
            raise ThinwireError("measuring peak memory needs Linux's /proc")
        return list(map(self._time, _KINDS))

    def _time(self, kind: str) -> LogResult:
        with tempfile.TemporaryDirectory(prefix="thinwire-") as folder:
            _write(log := Path(folder, "log"), _KINDS[kind], round(self.megabytes * 10**6))
            command = [sys.executable, "-c", _PEAK_AFTERWARDS, "explain", "--json", str(log)]
            started = time.perf_counter()
            done = subprocess.run(command, capture_output=True, text=True, check=True)
            seconds = time.perf_counter() - started
        peak = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", done.stderr)[0])
        return LogResult(kind, seconds, peak, json.loads(done.stdout)["cause"])

    def row(self, result: LogResult) -> list[str]:
        return [result.name, f"{result.seconds:.1f} s", in_bytes(result.peak_bytes), result.cause]


def _write(path: Path, line: Callable[[int, str], str], size: int) -> None:
    """Each repeat of the text has its capitals shuffled, so no line with a word in it recurs."""
    chance, text = random.Random(0), bytearray()
    while len(text) < min(size, _DISTINCT_BYTES):
        word = bytes(chance.choices(_CAPITALS, k=12)).decode()
        text += line(len(text), word).encode()
    with path.open("wb") as file:
        while file.tell() < size:
            shuffle = bytes.maketrans(_CAPITALS, bytes(chance.sample(_CAPITALS, len(_CAPITALS))))
            file.write(text.translate(shuffle))
        file.write(_ENDING.encode())
        os.fsync(file.fileno())
