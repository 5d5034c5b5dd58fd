"""The cost model on any number of ranks, for a model that exists only as shapes."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from thinwire.bench.workload import Encoder
from thinwire.errors import UsageError
from thinwire.kernels import reference
from thinwire.sync.auto.link import Link
from thinwire.sync.channel import Channel
from thinwire.sync.costs import Traffic
from thinwire.sync.exchange import Site, Training
from thinwire.sync.methods.coded import Coded
from thinwire.sync.methods.core import DGC, Dense
from thinwire.sync.methods.updates import Thin
from thinwire.sync.slots import Slot
from thinwire.sync.spec import parse_method


@dataclass(frozen=True, kw_only=True)
class Projection:
    name: str
    ranks: int
    bytes: int
    """That a rank sends in a step, with the headers of its messages."""
    seconds: float
    """That the link is busy with a step, before any overlap with computing."""


def project(
    specs: Sequence[str], counts: Sequence[int], encoder: Encoder, link: Link
) -> list[Projection]:
    with torch.device("meta"):
        named = list(encoder.build().named_parameters())
    results = []
    for spec, ranks in itertools.product(specs, counts):
        slots = [Slot(name, param) for name, param in named]
        channel = Channel(dist.ProcessGroup(dist.HashStore(), 0, ranks))
        traffic = _traffic(spec, Site(slots, channel, reference, Training(discovered=True)))
        seconds = link.seconds_for(traffic)
        results.append(
            Projection(name=spec, ranks=ranks, bytes=round(traffic.bytes), seconds=seconds)
        )
    return results


def _traffic(spec: str, plan: Site) -> Traffic:
    method = parse_method(spec)
    is_coded = isinstance(method, Coded) and not method._codec().varies
    if not (is_coded or isinstance(method, Dense | DGC | Thin)) or "scope=global" in str(method):
        raise UsageError(f"the cost model does not cover {spec}; measure it with `thinwire bench`")
    return method._traffic(plan)
