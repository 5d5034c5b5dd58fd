"""Finished runs on disk, each under a digest of all that decided its result."""

import dataclasses
import hashlib
import inspect
import itertools
import json
import math
import re
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from thinwire.basics.files import checksum, flush, replacing
from thinwire.bench.compare.outcome import Outcome, Point
from thinwire.bench.compare.plan import Trial
from thinwire.diagnose.secrets import redact
from thinwire.errors import UsageError
from thinwire.sync.methods.spec import parse_method
from thinwire.terminal import say

FORMAT = 1
RUNS, RESULT = "runs", "result.json"


def describe_method(spec: str) -> list[str]:
    """Its options with their defaults, and a digest of the file of each codec of the user's."""
    method = parse_method(spec)
    facts = [str(method)]
    for kind in method._users_classes():
        with suppress(OSError, TypeError):  # Compiled modules have no source.
            facts.append(checksum(Path(inspect.getfile(kind))))
    return facts


class StoredRuns:
    def __init__(
        self,
        out: Path,
        settings: Mapping[str, Any],
        methods: Mapping[str, list[str]],
        changes: Callable[[Path], str | None] = lambda _: None,
    ) -> None:
        """`methods` has `describe_method` of each spec.

        `changes` names something that the run in a folder read, and that has changed since.
        """
        self._runs, self._settings, self._methods = out / RUNS, dict(settings), methods
        self._changes = changes
        self._folders: dict[Trial, Path] = {}

    def folder(self, trial: Trial) -> Path:
        """Runs that read other files than today's keep their folders, and this takes the next."""
        if trial not in self._folders:
            digest = hashlib.sha256(json.dumps(self._identity(trial), sort_keys=True).encode())
            name = re.sub(r"[^A-Za-z0-9.]+", "-", redact(trial.method)).strip("-.")[:40]
            rate = f"-lr{trial.lr:g}" if trial.lr else ""
            stem, change = f"{name}-seed{trial.seed}{rate}-{digest.hexdigest()[:12]}", None
            for number in itertools.count(1):
                folder = self._runs / (stem if number == 1 else f"{stem}-{number}")
                if not (folder / RESULT).exists():
                    if change:
                        say(f"{change} has changed, so the earlier run of {trial} is not used")
                    break
                if not (change := self._changes(folder)):
                    break
            self._folders[trial] = folder
        return self._folders[trial]

    def cleared_folder(self, trial: Trial) -> Path:
        shutil.rmtree(folder := self.folder(trial), ignore_errors=True)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def load(self, trial: Trial) -> Outcome | None:
        """None if the run has yet to be made."""
        path = self.folder(trial) / RESULT
        try:
            return _outcome(_read(path)["outcome"])
        except FileNotFoundError:
            pass
        except UsageError:
            raise
        except (LookupError, TypeError, ValueError):
            say(f"{path} is damaged, so that run is made again", "warning")
        return None

    def store(self, trial: Trial, outcome: Outcome) -> None:
        """A failure is not kept, so that the run is tried again once its cause is mended."""
        if outcome.status == "failed":
            return
        score = outcome.score if outcome.status == "finished" else None  # JSON has no NaN.
        values = dataclasses.asdict(outcome) | {"score": score}
        record = {"format": FORMAT, **self._identity(trial), "outcome": values}
        record["method"] = redact(trial.method)
        record["full_method"] = list(map(redact, record["full_method"]))
        with replacing(self.folder(trial) / RESULT) as partial:
            partial.write_text(json.dumps(record) + "\n", encoding="utf-8")
            flush(partial)

    def other_settings(self) -> set[str]:
        """The settings in which runs that are here differ from the present ones."""
        names: set[str] = set()
        for path in self._runs.glob(f"*/{RESULT}"):
            with suppress(LookupError, TypeError, ValueError, AttributeError):
                theirs = _read(path)["settings"]
                names |= {key for key, own in self._settings.items() if theirs.get(key) != own}
        return names

    def _identity(self, trial: Trial) -> dict[str, Any]:
        facts = {"settings": self._settings, "full_method": self._methods[trial.method]}
        return dataclasses.asdict(trial) | facts


def _read(path: Path) -> Any:
    record = json.loads(path.read_bytes())
    if record["format"] != FORMAT:
        raise UsageError(
            f"{path} has format {record['format']!r}, and this thinwire reads format {FORMAT}; "
            "upgrade it, or choose another --out"
        )
    return record


def _outcome(values: Any) -> Outcome:
    if values["status"] == "diverged":
        return Outcome(status="diverged", reason=str(values["reason"]))
    curve = [Point(int(step), *map(float, rest)) for step, *rest in values["curve"]]
    score = float(values["score"])
    if not all(map(math.isfinite, (score, *curve[-1]))):
        raise ValueError(score)
    return Outcome(status="finished", score=score, curve=curve, kernels=str(values["kernels"]))
