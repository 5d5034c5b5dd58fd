"""`cached_map`: preprocess once, in parallel, for all ranks and all later runs."""

import functools
import multiprocessing
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, overload

from thinwire.basics import locks, randomness
from thinwire.basics.cores import usable_cores
from thinwire.data import faults
from thinwire.data.cache.entry import FORMAT, Unreadable, read_entry, write_entry
from thinwire.data.cache.keys import Code, Inputs
from thinwire.data.progress_bar import progress_bar
from thinwire.data.workers.pool import InProcess, Pool, in_order
from thinwire.data.workers.shipping import refuse_gpu_tensors
from thinwire.data.workers.task import BETWEEN, POSITION, Progress
from thinwire.diagnose.secrets import shortened
from thinwire.errors import ThinwireError, UsageError
from thinwire.terminal import say

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_FAILURES = 10
_AHEAD = 4


def cached_map(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    folder: str | os.PathLike[str],
    *,
    settings: Any = None,
    workers: int | None = None,
    timeout: float = 0,
) -> Sequence[Result]:
    """`[function(item) for item in items]`, kept in `folder` and read back an item at a time.

    Args:
        function: Returns tensors, arrays and plain values. Bind its options with
            `functools.partial`. A change to its code or options starts a new cache.
        items: One that changes, or that names a file that has changed, is computed again.
        folder: Of the processes that share it, one computes while the others wait.
        settings: Anything else that the results depend on, such as a vocabulary's file.
        workers: Processes to use: by default one a core, and with 0 none.
        timeout: Seconds after which an item counts as stuck, or 0 for no limit.
    """
    if not callable(function):
        raise UsageError(f"cached_map takes a function first; got a {type(function).__name__}")
    if not isinstance(workers or 0, int) or (workers or 0) < 0 or (timeout or 0) < 0:
        raise UsageError(f"workers and timeout must be 0 or more; got {workers!r} and {timeout!r}")
    items, name = list(items), _name_of(function)
    if workers is None:  # A loader's worker may not have children.
        workers = 0 if multiprocessing.current_process().daemon else usable_cores()
    if workers:
        refuse_gpu_tensors({"function": function, "items": items})
    version = Code().digest([FORMAT, function, Inputs().digest(settings)])[:16]
    home = Path(folder).expanduser().absolute() / f"{name}-{version}"
    keys = [Inputs().digest(item) for item in items]
    try:
        home.mkdir(parents=True, exist_ok=True)
        if _missing(home, keys):
            with _turn_at(home):
                jobs = [_Job(at, items[at], _path(home, keys[at])) for at in _missing(home, keys)]
                _compute(_Computing(function), jobs, min(workers, len(jobs)), timeout or 0, name)
    except OSError as error:
        raise ThinwireError(f"cannot use the cache {home}: {error.strerror}") from None
    return _Results(home, keys)


class _Results(Sequence[Any]):
    """It holds only names, so a dataset can keep it and take it to its workers."""

    def __init__(self, home: Path, keys: list[str]) -> None:
        self._home, self._keys = home, keys

    def __len__(self) -> int:
        return len(self._keys)

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Any]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return _Results(self._home, self._keys[index])
        path = _path(self._home, self._keys[index])
        try:
            return read_entry(path)
        except Unreadable as damage:
            raise ThinwireError(
                f"the cached result {path} is damaged ({damage}). Delete that file and run again, "
                "which computes it afresh"
            ) from None


class _Job(NamedTuple):
    number: int
    item: Any
    path: Path


@dataclass
class _Computing:
    function: Callable[[Any], Any]

    @property
    def parts(self) -> Mapping[str, Any]:
        return {"function": self.function}

    def begin(self, worker: int, workers: int) -> None:
        pass

    def __call__(self, job: _Job, progress: Progress) -> faults.Fault | None:
        for death in progress.deadly.values():
            return faults.died(None, job.number, death)
        progress.cells[POSITION] = 0
        randomness.seed_all(randomness.derive_seed(job.path.stem))
        try:
            result = self.function(job.item)
        except Exception as error:
            return faults.raised(None, job.number, error)
        progress.cells[POSITION] = BETWEEN
        try:
            write_entry(job.path, result)
        except OSError as error:
            raise ThinwireError(
                f"cannot write to the cache {job.path.parents[1]}: {error.strerror}. What is done "
                "so far is kept"
            ) from None
        return None


def _compute(work: _Computing, jobs: list[_Job], workers: int, timeout: float, name: str) -> None:
    failures: list[tuple[_Job, faults.Fault]] = []
    pool = Pool(work, workers, timeout=timeout) if workers else InProcess(work)
    with closing(pool), progress_bar(name, len(jobs)) as advance:
        for job, fault in in_order(pool, jobs, lambda job: job, _AHEAD * workers):
            advance(1)
            failures += [(job, fault)] if fault else []
            if len(failures) == _MOST_FAILURES:
                break
    if failures:
        lines = [
            f"  item {job.number}, {shortened(repr(job.item), 200)}: {fault.error}"
            for job, fault in failures
        ]
        count = f"{len(failures)} items, and stopped there" if len(lines) == _MOST_FAILURES else ""
        title = f"{name} failed on {count or f'{len(failures)} of {len(jobs):,} items'}:"
        advice = "Fix those or leave them out. The results so far are kept."
        raise ThinwireError("\n".join([title, *lines, advice, failures[0][1].traceback]).rstrip())


@contextmanager
def _turn_at(home: Path) -> Iterator[None]:
    """Ranks wait on a lock, since a collective would time out, and not every rank need call."""
    lock, has_waited = locks.lock_of(home), False
    while not lock.try_to_take():
        if not has_waited and os.environ.get("LOCAL_RANK", "0") in ("0", "1"):
            say(f"waiting for {lock.holder} to fill {home}")
        has_waited = True
        time.sleep(0.1)
    try:
        yield
    finally:
        lock.release()


def _missing(home: Path, keys: list[str]) -> list[int]:
    """The first place of each key that has no file, or an empty one."""
    places: dict[str, int] = {}
    for at, key in enumerate(keys):
        try:
            is_there = _path(home, key).stat().st_size > 0
        except FileNotFoundError:
            is_there = False
        if not is_there:
            places.setdefault(key, at)
    return list(places.values())


def _path(home: Path, key: str) -> Path:
    return home / key[:2] / f"{key}.safetensors"


def _name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return re.sub(r"\W", "", getattr(function, "__name__", type(function).__name__))[:60]
