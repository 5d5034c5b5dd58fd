"""One small file for each finished run, so that an interrupted suite goes on where it stopped."""

import functools
import hashlib
import json
import platform
from pathlib import Path
from typing import NamedTuple

import torch

import thinwire
from quality.training import CONTROL
from thinwire.basics.files import replacing

FORMAT = 1
_JOBS_CODE = [
    Path(__file__).with_name(f"{name}.py") for name in ("data", "models", "training", "jobs")
]
_METHODS_CODE = [
    path
    for package in ("sync", "comm", "codecs", "kernels")
    for path in sorted(Path(thinwire.__file__).with_name(package).rglob("*.py"))
]


class Outcome(NamedTuple):
    loss: float
    """On held-out data, for the rank whose model does worst."""
    fewer_bytes: float
    has_same_weights: bool
    """Whether all ranks end with the same bits."""
    seconds: float
    refusal: str | None = None
    """Why the method stopped with an error, if it did."""


class Trial(NamedTuple):
    job: str
    method: str
    ranks: int
    seed: int

    def load(self, folder: Path) -> Outcome | None:
        path = self._path(folder)
        return Outcome(**json.loads(path.read_text())["outcome"]) if path.exists() else None

    def save(self, folder: Path, outcome: Outcome) -> None:
        record = {"format": FORMAT, "trial": self._asdict(), "outcome": outcome._asdict()}
        with replacing(self._path(folder)) as partial:
            partial.write_text(json.dumps(record))

    def _path(self, folder: Path) -> Path:
        """Named after the code as well, so that a change to a job or a method runs it again."""
        identity = json.dumps([FORMAT, self, _code_digest(is_control=self.method == CONTROL)])
        return folder / f"{self.job}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.json"


@functools.cache
def _code_digest(*, is_control: bool) -> str:
    digest = hashlib.sha256(f"{torch.__version__} {platform.python_version()}".encode())
    for path in _JOBS_CODE if is_control else _JOBS_CODE + _METHODS_CODE:
        digest.update(path.read_bytes())
    return digest.hexdigest()
