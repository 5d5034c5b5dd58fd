"""Time training steps over a link, with every contender taking its turn in each round."""

import dataclasses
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
from thinwire.bench.workload import ALONE, PEERS, SETTLING_STEPS, STOCK, Contender, Encoder
from thinwire.recipes.progress import Display


@dataclass(frozen=True, kw_only=True)
class StepResult:
    name: str
    seconds: float
    """The median over rounds of the slowest rank's step."""
    slowdown: float
    """`seconds` over that of no communication."""
    bytes: int | None
    """Sent by one rank in a step, counted at its interface. None on loopback."""
    fewer_bytes: float | None
    """Stock DDP's bytes over these."""


def time_steps(
    hosts: Sequence[Host], specs: Sequence[str], encoder: Encoder, rounds: int
) -> list[StepResult]:
    names = list(dict.fromkeys([*PEERS, *specs]))
    measured = call_on(hosts, _take_turns, names, dataclasses.asdict(encoder), rounds)
    counted = hosts[0].holder is not None
    return [
        StepResult(
            name=name,
            seconds=seconds,
            slowdown=seconds / measured[ALONE][0],
            bytes=round(sent) if counted and name != ALONE else None,
            fewer_bytes=measured[STOCK][1] / sent if counted and name != ALONE else None,
        )
        for name, (seconds, sent) in measured.items()
    ]


def _take_turns(names: list[str], shape: dict[str, Any], rounds: int) -> dict[str, list[float]]:
    """Turns keep a change in the machine's speed from favouring anyone."""
    job = thinwire.init()
    contenders = [Contender(name, Encoder(**shape)) for name in names]
    total = SETTLING_STEPS + rounds
    seconds, sent = torch.zeros(2, len(names), total, dtype=torch.float64)
    display = Display(total) if job.rank == 0 else None
    for turn in range(total):
        for index, contender in enumerate(contenders):
            contender.draw_batch()
            dist.barrier()
            before, started = _bytes_sent(), time.perf_counter()
            contender.step()
            seconds[index, turn] = time.perf_counter() - started
            dist.barrier()  # Until the peers are done, some bytes may still be queued here.
            sent[index, turn] = _bytes_sent() - before
        if display:
            display.advance(turn + 1)
    if display:
        display.close()
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    dist.all_reduce(sent)
    return {
        name: [
            statistics.median(seconds[index, SETTLING_STEPS:].tolist()),
            sent[index, SETTLING_STEPS:].mean().item() / job.world_size,
        ]
        for index, name in enumerate(names)
    }


def _bytes_sent() -> int:
    return psutil.net_io_counters(pernic=True)[os.environ["GLOO_SOCKET_IFNAME"]].bytes_sent
