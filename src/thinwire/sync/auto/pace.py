"""Measure the job: how long it computes, how long it waits, and how much memory is free."""

import os
import statistics

import psutil
import torch

from thinwire.comm.timing import Lap, has_passed, now, seconds_between
from thinwire.diagnose.doctor.machine import memory_limit

_COPY_BYTES = 2**25


def typical_seconds(laps: list[Lap], *, waiting: bool) -> tuple[float, float, float]:
    """Take laps from the list, and give the medians of their seconds.

    An evaluation or a compilation then does not count. Unless it is `waiting`, laps that the device
    has yet to finish are left for next time.
    """
    finished = sum(waiting or has_passed(lap.end) for lap in laps) or 1
    rows = [lap.seconds() for lap in laps[:finished]]
    del laps[:finished]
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
