"""Time that a device spends, and numbers that it computes, read without holding it up."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

Moment = float | torch.cuda.Event


def now(device: torch.device) -> Moment:
    """On a GPU the host runs ahead, and does not wait for NCCL, so its clock would mislead."""
    if device.type != "cuda":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event


def has_passed(moment: Moment) -> bool:
    return isinstance(moment, float) or moment.query()


def seconds_between(start: Moment, end: Moment) -> float:
    if isinstance(start, float) and isinstance(end, float):
        return end - start
    assert not isinstance(start, float)
    assert not isinstance(end, float)
    end.synchronize()
    return start.elapsed_time(end) / 1000


class Readout:
    """A tensor on its way to the host."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True)
        self._arrival = now(tensor.device)

    def has_arrived(self) -> bool:
        return has_passed(self._arrival)

    def wait(self) -> Tensor:
        if not isinstance(self._arrival, float):
            self._arrival.synchronize()
        return self._copy


class Stopwatch:
    """Adds up spans of time, once it has been given a device."""

    def __init__(self) -> None:
        self.device: torch.device | None = None
        self._spans: list[tuple[Moment, Moment]] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        start = None if self.device is None else now(self.device)
        yield
        if start is not None and self.device is not None:
            self._spans.append((start, now(self.device)))

    def take(self) -> list[tuple[Moment, Moment]]:
        spans, self._spans = self._spans, []
        return spans
