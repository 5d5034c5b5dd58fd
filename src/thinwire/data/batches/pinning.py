"""Copy batches to page-locked memory beside the training step, for as long as that works."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from thinwire.data import torch_internals
from thinwire.data.epochs.position import Step
from thinwire.errors import WarnOnce


class Pinner:
    def __init__(self) -> None:
        self._failure = WarnOnce()

    def pinned(self, steps: Iterator[Step]) -> Iterator[Step]:
        """Only the copy runs in the thread, one batch ahead. Collectives stay in the caller's."""
        device = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        with ThreadPoolExecutor(1, "thinwire-pinning") as thread:
            waiting: list[tuple[Step, Future[Step]]] = []
            while not self._failure.has_warned:
                try:
                    step = next(steps, None)
                except Exception:
                    yield from map(self._outcome, waiting)  # The batch before the error is good.
                    raise
                if step is None:
                    break
                waiting.append((step, thread.submit(_pin, step, device)))
                if len(waiting) > 1:
                    yield self._outcome(waiting.pop(0))
            yield from map(self._outcome, waiting)
        yield from steps

    def _outcome(self, copying: tuple[Step, Future[Step]]) -> Step:
        step, copy = copying
        if (error := copy.exception()) is None:
            return copy.result()
        reason = str(error).partition("\n")[0][:200]
        self._failure(f"pinning memory failed, so the loader goes on without it ({reason}).")
        return step


def _pin(step: Step, device: int | None) -> Step:
    if device is not None:
        torch.cuda.set_device(device)  # A new thread starts on GPU 0, whichever is this rank's.
    return step._replace(batch=torch_internals.pin(step.batch))
