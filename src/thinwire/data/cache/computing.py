"""Compute the missing items in workers, and store each with a record of its inputs."""

import functools
import os
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from thinwire.basics import randomness
from thinwire.basics.progress_bar import progress_bar
from thinwire.data.bad_samples import faults
from thinwire.data.cache.dependencies import Dependencies
from thinwire.data.cache.keys import names_in, version_of
from thinwire.data.cache.recorder import Recorder
from thinwire.data.cache.records import Inputs, SharedInputs, result_path, write_record
from thinwire.data.cache.result_files import write_result
from thinwire.data.workers.pool import in_order, start_pool
from thinwire.data.workers.task import BETWEEN, POSITION, Progress
from thinwire.diagnose.secrets import shortened
from thinwire.errors import ThinwireError
from thinwire.terminal import say

_MOST_FAILURES = 10
_AHEAD = 4


class Job(NamedTuple):
    number: int
    item: Any
    key: str
    seed: str = ""
    """Takes the key's place in seeding the random generators."""


@dataclass
class MapWork:
    """Gives the name of a job's result, its fault, or None if this process must not compute it."""

    function: Callable[[Any], Any]
    name: str
    version: str
    deps: Dependencies
    home: Path
    named_in_settings: set[str]
    workers: int
    timeout: float
    _is_spawned: bool = False
    _recorder: Recorder | None = None

    def __getstate__(self) -> dict[str, Any]:
        """The rest of `deps` points into this process's memory."""
        deps = Dependencies(words=self.deps.words, packages=self.deps.packages)
        return vars(self) | {"deps": deps, "_is_spawned": True, "_recorder": None}

    @property
    def parts(self) -> Mapping[str, Any]:
        return {"function": self.function}

    def begin(self, worker: int, workers: int) -> None:
        if self._recorder:  # It knows what the function has loaded and kept so far.
            return
        # A spawned worker has the globals that importing gives, and not those set since.
        if not self._is_spawned or version_of(self.function, self.deps) == self.version:
            self._recorder = Recorder(self.home, self.deps, self.named_in_settings)

    def __call__(self, job: Job, progress: Progress) -> str | faults.Fault | None:
        for death in progress.deadly.values():
            return faults.died(None, job.number, death)
        if not self._recorder:
            return None
        names, call = names_in(job.item), functools.partial(self.function, job.item)
        progress.cells[POSITION] = 0
        randomness.seed_all(randomness.derive_seed(job.seed or job.key))
        try:
            result, inputs = self._recorder.record(call, names)
        except Exception as error:
            return faults.raised(None, job.number, error)
        progress.cells[POSITION] = BETWEEN
        return store(self.home, job.key, result, inputs, self._recorder.shared)


def store(home: Path, key: str, result: Any, inputs: Inputs, shared: SharedInputs) -> str:
    """Gives the result's name."""
    name = key[:8] + os.urandom(12).hex()
    try:
        write_result(result_path(home, name), result)
        shared.save()
        write_record(home, key, name, inputs, shared.name)
    except OSError as error:
        raise ThinwireError(
            f"cannot write to the cache {home}: {error.strerror}. What is done so far is kept"
        ) from None
    return name


def compute(work: MapWork, jobs: list[Job]) -> dict[str, str]:
    """The name of the result for each job's key."""
    results: dict[str, str] = {}
    failures: list[tuple[Job, faults.Fault]] = []
    if not (workers := min(work.workers, len(jobs))):
        work.begin(0, 0)
    pool = start_pool(work, workers, work.timeout)
    with closing(pool), progress_bar(work.name, len(jobs)) as advance:
        for job, answer in in_order(pool, jobs, lambda job: job, _AHEAD * workers):
            if answer is None:
                break
            advance(1)
            if isinstance(answer, str):
                results[job.key] = answer
            else:
                failures.append((job, answer))
            if len(failures) == _MOST_FAILURES:
                break
    if failures:
        raise _failure(failures, len(jobs), work.name)
    if left := [job for job in jobs if job.key not in results]:
        say(
            f"{work.name} runs without workers, since it uses globals that spawned ones would "
            "lack. To use every core, bind those values with functools.partial"
        )
        work.workers = 0
        results |= compute(work, left)
    return results


def _failure(failures: list[tuple[Job, faults.Fault]], total: int, name: str) -> ThinwireError:
    lines = [
        f"  item {job.number}, {shortened(repr(job.item), 200)}: {fault.error}"
        for job, fault in failures
    ]
    count = f"{len(failures)} items, and stopped there" if len(lines) == _MOST_FAILURES else ""
    title = f"{name} failed on {count or f'{len(failures)} of {total:,} items'}:"
    advice = "Fix those or leave them out. The results so far are kept."
    return ThinwireError("\n".join([title, *lines, advice, failures[0][1].traceback]).rstrip())
