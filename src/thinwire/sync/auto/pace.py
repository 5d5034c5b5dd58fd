"""Measure the job: how long it computes, how long it waits, and how much memory is free."""

import os
import statistics
from dataclasses import dataclass, field

import psutil
import torch

from thinwire.diagnose.doctor.machine import memory_limit
from thinwire.sync.stopwatch import Moment, Stopwatch, has_passed, now, seconds_between

_COPY_BYTES = 2**25


@dataclass
class _Lap:
    """From one backward pass's first bucket to the next one's."""

    start: Moment
    last_bucket: Moment
    waits: list[tuple[Moment, Moment]] = field(default_factory=list)
    early_waits: int = 0
    """How many of the waits came before the last bucket."""


class Laps:
    def __init__(self, waiting: Stopwatch, device: torch.device) -> None:
        self._waiting, self._device = waiting, device
        self._current: _Lap | None = None
        self._done: list[tuple[_Lap, Moment]] = []
        waiting.device = device

    def start(self) -> None:
        self._waiting.take()
        moment = now(self._device)
        self._current = _Lap(moment, moment)

    def note_bucket(self) -> None:
        if lap := self._current:
            lap.waits += self._waiting.take()
            lap.last_bucket, lap.early_waits = now(self._device), len(lap.waits)

    def stop(self) -> None:
        if lap := self._current:
            lap.waits += self._waiting.take()
            self._done.append((lap, now(self._device)))
        self._current = None

    def forget(self) -> None:
        """Laps under one method say little about the next."""
        self._done = []

    def take(self, *, waiting: bool) -> tuple[float, float, float]:
        """Typical seconds of work, of work between the first bucket and the last, and of waiting.

        They are medians, so that an evaluation or a compilation does not count. Unless it is
        `waiting`, laps that the device has yet to finish are left for next time.
        """
        finished = sum(waiting or has_passed(end) for _, end in self._done) or 1
        rows = []
        for lap, end in self._done[:finished]:
            waits = [seconds_between(*span) for span in lap.waits]
            window = seconds_between(lap.start, lap.last_bucket) - sum(waits[: lap.early_waits])
            rows.append((seconds_between(lap.start, end) - sum(waits), window, sum(waits)))
        del self._done[:finished]
        work, window, waited = map(statistics.median_low, zip(*rows, strict=True))
        return work, window, waited


def copy_seconds(numel: int, device: torch.device) -> float:
    """For so many floats, once. Kernels' costs are known as multiples of this."""
    source, target = torch.ones(2, min(numel, _COPY_BYTES // 4), dtype=torch.float32, device=device)
    times = []
    for _ in range(3):
        start = now(device)
        target.copy_(source)
        times.append(seconds_between(start, now(device)))
    return min(times) * numel / len(source)


def free_memory(device: torch.device) -> float:
    """This rank's share, in bytes, of what even a step's peak leaves free."""
    if device.type == "cuda":
        # What torch has reserved is for activations.
        return torch.cuda.mem_get_info(device)[0]
    sharing = os.environ.get("LOCAL_WORLD_SIZE", "")
    ranks = max(int(sharing), 1) if sharing.isdecimal() else 1
    free = psutil.virtual_memory().available / ranks
    if limit := memory_limit():
        return min(free, limit / ranks - psutil.Process().memory_info().rss)
    return free
