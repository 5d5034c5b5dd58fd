"""What is trained: how a run of it starts, and how its result is read."""

import hashlib
import json
import math
import re
import shlex
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from thinwire.basics.files import checksum
from thinwire.bench.compare import outcome
from thinwire.bench.compare.outcome import Measurements, Outcome, Point
from thinwire.bench.compare.plan import Plan, Trial
from thinwire.bench.compare.recipes import RECIPES
from thinwire.diagnose.secrets import redact, shortened
from thinwire.errors import UsageError
from thinwire.recipes.files import visible_files
from thinwire.worker import metrics

_LARGEST_HASHED_BYTES = 2**28
_MAIN = "import sys, torch; from thinwire.cli.main import main; sys.exit(main())"
"""The meter loads with torch, and must not find one of our own modules half imported."""
_THINWIRE = (sys.executable, "-P", "-u", "-c", _MAIN)
_OUR_MESSAGE = re.compile(r"thinwire: .*")
"""One ends rank 0's output, with numbers that would pass for the score."""


class Workload(ABC):
    title: str
    arguments: Sequence[str]
    score_name: str
    maximize: bool
    chooses_method = True
    """Whether the command names the method, so that none needs to be imposed."""
    prints_score = False

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """What is known to decide a run's result before it starts, and is alike on all machines."""

    @abstractmethod
    def command(self, trial: Trial, scratch: Path) -> list[str]: ...

    @abstractmethod
    def read(self, measured: Measurements, folder: Path) -> Outcome:
        """`folder` has the logs, and is kept."""


class Recipe(Workload):
    def __init__(self, name: str, arguments: Sequence[str], inputs: Sequence[Path] = ()) -> None:
        self._name, self.arguments, self._inputs = name, list(arguments), inputs
        self.title, recipe = shlex.join([name, *arguments]), RECIPES[name]
        self._metric, self.score_name = recipe.metric, recipe.score_name
        self.maximize = recipe.maximize

    def settings(self) -> dict[str, Any]:
        return {"data": _digest(self._inputs)}

    def command(self, trial: Trial, scratch: Path) -> list[str]:
        flags = [f"--compress={trial.method}", f"--seed={trial.seed}", f"--run-dir={scratch}"]
        rate = [f"--lr={trial.lr}"] if trial.lr else []
        return [*_THINWIRE, self._name, "train", *flags, *rate, *self.arguments]

    def read(self, measured: Measurements, folder: Path) -> Outcome:
        records: list[dict[str, Any]] = []
        if (file := measured.scratch / metrics.LINES).exists():
            text = redact(file.read_text(encoding="utf-8"))
            (folder / metrics.LINES).write_text(text, encoding="utf-8")
            records = metrics.read_records(measured.scratch)
        for record in records:
            # A model of NaNs still has an accuracy, so any of a validation's figures counts.
            is_validation = self._metric in record
            if None in (record.values() if is_validation else [record.get("train/loss", 0)]):
                return outcome.diverged(f"the loss is not finite at step {record['step']}")
        if measured.failure:
            return outcome.failed(measured.failure)
        steps, first = outcome.each_step(measured.samples), measured.samples[0][0]
        # The recipe's own clock stops for validation.
        curve = [
            Point(
                record["step"],
                max(record["time/training"] - first["seconds"], 0),
                steps[min(record["step"], len(steps)) - 1].bytes,
                record["train/loss"],
            )
            for record in records
            if "train/loss" in record
        ]
        return Outcome(
            status="finished",
            score=metrics.latest_values(measured.scratch)[self._metric],
            curve=outcome.condensed(curve),
            kernels=first["kernels"],
        )


class Script(Workload):
    def __init__(
        self,
        python: Sequence[str],
        arguments: Sequence[str],
        source: Path,
        pattern: re.Pattern[str] | None = None,
        *,
        maximize: bool = False,
    ) -> None:
        """`python` is a command that ends with the script. `pattern` finds its printed score."""
        self._python, self.arguments, self._source = python, arguments, source
        self._pattern, self.maximize = pattern, maximize
        self.title = shlex.join([*python[-1:], *arguments])
        self.score_name = "score" if pattern else "training loss"
        self.chooses_method, self.prints_score = self._takes("{method}"), pattern is not None

    def check(self, plan: Plan) -> None:
        without = [method for method, rates in plan.rates.items() if None in rates]
        if self._takes("{lr}") and without:
            raise UsageError(
                f"the script's arguments hold {{lr}}, but --lr has none for {without[0]}"
            )
        if not self._takes("{lr}") and len(without) < len(plan.rates):
            raise UsageError(
                "--lr cannot reach the script: write {lr} among its arguments, as in "
                f"`{self._python[-1]} --learning-rate {{lr}}`"
            )

    def settings(self) -> dict[str, Any]:
        return {
            "script": _digest([self._source]),
            "score": self._pattern and self._pattern.pattern,
        }

    def command(self, trial: Trial, scratch: Path) -> list[str]:
        own = scratch / "script"  # Apart from our notes, which it might delete or try to load.
        own.mkdir(exist_ok=True)
        values = {"method": trial.method, "seed": trial.seed, "lr": trial.lr, "dir": own}
        placeholder = re.compile(rf"\{{({'|'.join(values)})\}}")
        filled = (placeholder.sub(lambda key: str(values[key[1]]), each) for each in self.arguments)
        return [*self._python, *filled]

    def read(self, measured: Measurements, folder: Path) -> Outcome:
        steps = outcome.each_step(measured.samples)
        losses = [each[-1]["loss"] for each in measured.samples]
        if any(loss is not None and not math.isfinite(loss) for loss in losses):
            return outcome.diverged(f"the loss is not finite at step {len(steps)}")
        if measured.failure:
            return outcome.failed(measured.failure)
        if not steps:
            return outcome.failed(
                "no optimizer stepped after a DistributedDataParallel model had run, so there was "
                "nothing to compare. The script must run in a Python that has thinwire"
            )
        if not (known := [point for point in steps if math.isfinite(point.loss)]):
            return outcome.failed("no loss was seen: the script must call backward() on a scalar")
        score = fmean(point.loss for point in known[-math.ceil(len(known) / 10) :])
        if self._pattern:
            found = self._pattern.findall(_OUR_MESSAGE.sub("", measured.output))
            try:
                score = float(found[-1])
            except (IndexError, ValueError):
                seen = f"{shortened(found[-1], 40)!r}, not a number," if found else "nothing"
                return outcome.failed(f"--score matched {seen} in rank 0's output")
        if not math.isfinite(score):
            return outcome.diverged(f"the score is {score}")
        curve, kernels = outcome.condensed(known), measured.samples[0][0]["kernels"]
        return Outcome(status="finished", score=score, curve=curve, kernels=kernels)

    def _takes(self, placeholder: str) -> bool:
        return any(placeholder in argument for argument in self.arguments)


def _digest(paths: Sequence[Path]) -> str:
    """Of the files' contents, or of their names and sizes where reading them would take long."""
    files = [file for path in paths for file in (visible_files(path) if path.is_dir() else [path])]
    sizes = {file: file.stat().st_size for file in files if file.is_file()}
    is_small = sum(sizes.values()) <= _LARGEST_HASHED_BYTES
    # A file's folder may be its class, but the rest of its path may differ between machines.
    facts = [
        (file.parts[-2:], checksum(file) if is_small else size) for file, size in sizes.items()
    ]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]
