"""`cached_map`: preprocess once, in parallel, for all ranks and all later runs."""

import functools
import multiprocessing
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from thinwire.basics import locks
from thinwire.basics.cores import usable_cores
from thinwire.basics.waiting import waiting_for_ranks
from thinwire.data.cache.computing import Job, MapWork, compute
from thinwire.data.cache.dependencies import Dependencies
from thinwire.data.cache.fingerprints import hashed
from thinwire.data.cache.keys import keys_of, names_in, version_of
from thinwire.data.cache.migration import adopt
from thinwire.data.cache.records import current_results, result_path
from thinwire.data.cache.result_files import Unreadable, read_result
from thinwire.data.workers.pickling import refuse_gpu_tensors
from thinwire.errors import ThinwireError, UsageError
from thinwire.terminal import say

Item = TypeVar("Item")
Result = TypeVar("Result")


def cached_map(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    folder: str | os.PathLike[str],
    *,
    settings: Any = None,
    workers: int | None = None,
    timeout: float = 0,
) -> Sequence[Result]:
    """Compute `[function(item) for item in items]` once, for all ranks and all later runs.

    The items are computed in parallel, and each result is stored as a file. Of the processes that
    share the folder, one computes while the others wait.

    Args:
        function: Takes one item, and returns tensors, arrays and plain values. A change to any
            code or value that it can reach starts a new cache.
        items: The inputs. An item is computed again if it changes, or if a file or an environment
            variable that was read for it does.
        folder: Where the results are stored.
        settings: Whatever else the results depend on, such as the revision of a dataset on a
            server. A change to it starts a new cache.
        workers: The number of processes to use. The default is one for each core, and with 0 the
            items are computed in this process.
        timeout: The seconds after which an item counts as stuck, or 0 for no limit.

    Returns:
        A sequence that reads each result from disk when asked, and can serve as a dataset.

    Raises:
        ThinwireError: Some items have failed, and the message lists them. The other results are
            kept.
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
    version = version_of(function, deps := Dependencies())
    (of_settings,), keys = keys_of([settings], deps, "settings"), keys_of(items, deps)
    deps.refuse_opaque()
    home = Path(folder).expanduser().absolute() / f"{name}-{hashed([version, of_settings])[:16]}"
    places = {key: at for at, key in reversed(list(enumerate(keys)))}
    try:
        home.mkdir(parents=True, exist_ok=True)
        results = current_results(home, places)
        if len(results) < len(places):
            with _locked(home):
                results |= current_results(home, places.keys() - results.keys())
                jobs = [Job(at, items[at], keys[at]) for at in sorted(places.values())]
                named = names_in(settings)
                work = MapWork(function, name, version, deps, home, named, workers, timeout or 0)
                results |= adopt(work, settings, jobs)
                if missing := [job for job in jobs if job.key not in results]:
                    results |= compute(work, missing)
    except OSError as error:
        raise ThinwireError(f"cannot use the cache {home}: {error.strerror}") from None
    return _Results(home, [results[key] for key in keys])


class _Results(Sequence[Any]):
    """It holds only names, so a dataset can keep it and take it to its workers."""

    def __init__(self, home: Path, names: list[str]) -> None:
        self._home, self._names = home, names

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return _Results(self._home, self._names[index])
        path = result_path(self._home, self._names[index])
        try:
            return read_result(path)
        except Unreadable as damage:
            raise ThinwireError(
                f"the cached result {path} is damaged ({damage}). Delete that file and run again, "
                "which computes it afresh"
            ) from None


@contextmanager
def _locked(home: Path) -> Iterator[None]:
    """Ranks wait on a lock, since a collective would time out, and not every rank need call."""
    lock, has_waited = locks.lock_of(home), False
    while not lock.try_to_take():
        if not has_waited and os.environ.get("LOCAL_RANK", "0") in ("0", "1"):
            say(f"waiting for {lock.holder} to fill {home}")
        has_waited = True
        with waiting_for_ranks("cached_map"):
            time.sleep(0.1)
    try:
        yield
    finally:
        lock.release()


def _name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return re.sub(r"\W", "", getattr(function, "__name__", type(function).__name__))[:60]
