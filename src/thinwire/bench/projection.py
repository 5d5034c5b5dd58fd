"""The cost model on any number of ranks, for a model that exists only as shapes."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from thinwire.bench.workload import Encoder
from thinwire.comm.channel import Channel
from thinwire.comm.costs import Traffic
from thinwire.comm.membership import Membership
from thinwire.errors import UsageError
from thinwire.kernels import reference
from thinwire.sync.auto.link import Link
from thinwire.sync.context import Context, Training
from thinwire.sync.methods.spec import parse_method
from thinwire.sync.params import ParamState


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
        params = [ParamState(name, tensor) for name, tensor in named]
        channel = Channel(Membership(dist.ProcessGroup(dist.HashStore(), 0, ranks)))
        traffic = _traffic(spec, Context(params, channel, reference, Training(discovered=True)))
        seconds = link.seconds_for(traffic)
        results.append(
            Projection(name=spec, ranks=ranks, bytes=round(traffic.bytes), seconds=seconds)
        )
    return results


def _traffic(spec: str, plan: Context) -> Traffic:
    if not (traffic := parse_method(spec)._traffic(plan)):
        raise UsageError(f"the cost model does not cover {spec}; measure it with `thinwire bench`")
    return traffic
