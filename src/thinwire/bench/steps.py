"""Time training steps over a link, with every contender taking its turn in each round."""

import dataclasses
import math
import os
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import psutil
import torch
import torch.distributed as dist

import thinwire
from thinwire.bench.links import Host
from thinwire.bench.ranks import call_on
from thinwire.bench.workload import ALONE, SETTLING_STEPS, STOCK, Contender, Encoder
from thinwire.recipes.progress import Display


@dataclass(frozen=True, kw_only=True)
class StepResult:
    name: str
    seconds: float
    """The slowest rank's step: the median over rounds, or the mean over consecutive steps."""
    slowdown: float
    """`seconds` over that of no communication."""
    bytes: int | None
    """Sent by one rank in a step, counted at its interface. None on loopback."""
    fewer_bytes: float | None
    """Stock DDP's bytes over these."""
    chosen: str | None = None
    """What `auto` ended with."""
    settled: int | None = None
    """The step at which it last switched."""


def time_steps(
    hosts: Sequence[Host], names: Sequence[str], encoder: Encoder, rounds: int, consecutive: int = 1
) -> list[StepResult]:
    """`names` are peers and specs. Each takes `consecutive` steps in its turn."""
    names = list(dict.fromkeys([ALONE, *names]))
    measured = call_on(hosts, _take_turns, names, dataclasses.asdict(encoder), rounds, consecutive)
    counted = hosts[0].holder is not None
    return [
        StepResult(
            name=name,
            seconds=seconds,
            slowdown=seconds / measured[ALONE][0],
            bytes=round(sent) if counted and name != ALONE else None,
            fewer_bytes=measured[STOCK][1] / sent
            if counted and name != ALONE and STOCK in measured
            else None,
            chosen=chosen,
            settled=settled,
        )
        for name, (seconds, sent, chosen, settled) in measured.items()
    ]


def _take_turns(
    names: list[str], shape: dict[str, Any], rounds: int, consecutive: int
) -> dict[str, list[Any]]:
    """Turns keep a change in the machine's speed from favouring anyone."""
    job = thinwire.init()
    contenders = [Contender(name, Encoder(**shape)) for name in names]
    untimed = math.ceil(SETTLING_STEPS / consecutive)
    total = untimed + rounds
    switches: list[tuple[str | None, int | None]] = [(None, None)] * len(names)
    seconds, sent = torch.zeros(2, len(names), total, dtype=torch.float64)
    display = Display(total) if job.rank == 0 else None
    for turn in range(total):
        for index, contender in enumerate(contenders):
            contender.draw_batch()
            dist.barrier()
            before, started = _bytes_sent(), time.perf_counter()
            for step in range(turn * consecutive, (turn + 1) * consecutive):
                contender.step()
                if contender.wire and contender.wire.stats().chosen != switches[index][0]:
                    switches[index] = contender.wire.stats().chosen, step
            if consecutive > 1:
                dist.barrier()  # An exchange that overlaps the next step must not go free.
            seconds[index, turn] = time.perf_counter() - started
            dist.barrier()  # Until the peers are done, some bytes may still be queued here.
            sent[index, turn] = _bytes_sent() - before
        if display:
            display.advance(turn + 1)
    if display:
        display.close()
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    dist.all_reduce(sent)
    typical = statistics.median if consecutive == 1 else statistics.mean
    return {
        name: [
            typical(seconds[index, untimed:].tolist()) / consecutive,
            sent[index, untimed:].mean().item() / job.world_size / consecutive,
            *switches[index],
        ]
        for index, name in enumerate(names)
    }


def _bytes_sent() -> int:
    return psutil.net_io_counters(pernic=True)[os.environ["GLOO_SOCKET_IFNAME"]].bytes_sent
