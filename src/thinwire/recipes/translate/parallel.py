"""Map over a stream of chunks with a pool of processes."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from thinwire import ThinwireError
from thinwire.recipes.translate.lines import Chunk

T = TypeVar("T")

_shared: Any = None
"""In a worker: the first argument of every call, which is sent only once."""


def in_parallel(
    function: Callable[[Any, Chunk], T], shared: Any, chunks: Iterable[Chunk], workers: int
) -> Iterator[T]:
    """In order, and never far ahead of the caller."""
    if workers == 1:
        yield from (function(shared, chunk) for chunk in chunks)
        return
    with ProcessPoolExecutor(workers, initializer=_start_worker, initargs=(shared,)) as pool:
        ahead: deque[Future[T]] = deque()
        try:
            for chunk in chunks:
                ahead.append(pool.submit(_call, function, chunk))
                if len(ahead) > 2 * workers:
                    yield ahead.popleft().result()
            yield from (each.result() for each in ahead)
        except BrokenProcessPool:
            raise ThinwireError("a worker was killed; if memory ran out, lower --workers") from None


def _start_worker(shared: Any) -> None:
    global _shared
    _shared = shared
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_die_with_parent, daemon=True).start()


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _call(function: Callable[[Any, Chunk], T], chunk: Chunk) -> T:
    return function(_shared, chunk)
