"""A thread and a process group, on which one optimizer's buckets are exchanged in order.

An exchange may wait for other ranks. In a backward pass that could deadlock: a rank that lacks a
gradient sends its bucket only at `step()`, and may need this rank for something else before that.
"""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future

import torch
import torch.distributed as dist

_Task = tuple[Callable[[], None], Future[None]]


class ExchangeThread:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.is_free = False
        """Whether its optimizer is gone, and has left no collective half done."""
        self.is_mid_step = False
        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="thinwire-exchange", daemon=True)
        self._thread.start()

    def run(self, task: Callable[[], None]) -> Future[None]:
        done: Future[None] = Future()
        self._tasks.put((task, done))
        return done

    def stop(self, patience: float) -> bool:
        """Return whether the thread has ended, which it cannot while it waits for another rank."""
        self._tasks.put(None)
        self._thread.join(patience)
        return not self._thread.is_alive()

    @torch.no_grad()
    def _run(self) -> None:
        while entry := self._tasks.get():
            try:
                entry[0]()
            except BaseException as error:
                entry[1].set_exception(error)
            else:
                entry[1].set_result(None)
            del entry  # It would keep a finished model alive.
