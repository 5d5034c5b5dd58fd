"""Measure the link with the collective that a dense step would use."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from thinwire.comm.costs import Traffic
from thinwire.comm.pipeline import Pipeline
from thinwire.comm.timing import HostCopy, on_device
from thinwire.sync.context import Context

_SMALLEST, _LARGEST = 2**16, 2**25
_GROWTH = 4
_LONG_ENOUGH = 0.015
"""Seconds of transfer, against which the scheduler's noise is small."""


@dataclass(frozen=True)
class Link:
    rate: float
    """Bytes a second."""
    hop: float
    """Seconds that each trip of a collective takes, however little it carries."""

    def seconds_for(self, traffic: Traffic) -> float:
        return traffic.bytes / self.rate + traffic.trips * self.hop

    def __str__(self) -> str:
        bits = 8 * self.rate
        speed = f"{bits / 1e9:.1f} Gbit/s" if bits >= 1e9 else f"{bits / 1e6:.3g} Mbit/s"
        return f"{speed} and {in_ms(2 * self.hop)} an exchange"


def in_ms(seconds: float) -> str:
    return f"{1000 * seconds:,.{1 if seconds < 0.01 else 0}f} ms"


def highest(context: Context, values: Sequence[float]) -> HostCopy:
    """Over all ranks. Every choice follows from such numbers alone, so ranks choose alike."""
    agreed = on_device(values, context.device, torch.float64)
    for group in filter(None, (context.channel.members.group, context.shard_group)):
        dist.all_reduce(agreed, dist.ReduceOp.MAX, group)
    return HostCopy(agreed)


def probe(context: Context) -> tuple[Link, float]:
    """The link, and the seconds that measuring it took. It never sends more than the model."""
    channel, device = context.channel, context.device

    def timed(nbytes: int, tries: int) -> float:
        zeros = torch.zeros(max(nbytes // 4, channel.size), dtype=torch.float32, device=device)
        times = []
        for _ in range(tries):
            started = time.perf_counter()
            Pipeline.finish(channel.average(zeros))
            zeros[0].item()
            times.append(time.perf_counter() - started)
        return highest(context, [min(times)]).wait().item()

    latency = timed(0, tries=3)
    largest = min(context.nbytes, _LARGEST)
    nbytes, spent = min(_SMALLEST, largest), 4 * latency
    while True:
        seconds = timed(nbytes, tries=1)
        spent += seconds + latency
        if nbytes == largest or seconds - latency > max(_LONG_ENOUGH, 3 * latency):
            break
        nbytes = min(nbytes * _GROWTH, largest)
    # TCP has opened its window by now, and a hiccup would not come twice.
    seconds = min(seconds, timed(nbytes, tries=1))
    channel.waiting.take()  # It is no part of a step.
    rate = float(channel.average_cost(nbytes)) / max(seconds - latency, seconds / 10)
    return Link(rate, latency / 2), spent + seconds + latency
