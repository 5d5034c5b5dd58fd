"""The cost model on any number of ranks, for a model that exists only as shapes."""

import itertools
from dataclasses import dataclass, field
from typing import Annotated

import torch
import torch.distributed as dist
from tyro.conf import arg

from thinwire.bench import links
from thinwire.bench.benchmarks.base import Benchmark, Specs
from thinwire.bench.benchmarks.training import Encoder
from thinwire.comm.channel import Channel
from thinwire.comm.membership import Membership
from thinwire.errors import UsageError
from thinwire.kernels import reference
from thinwire.sync.auto.link import Link
from thinwire.sync.context import Context, Training
from thinwire.sync.methods.spec import parse_method
from thinwire.sync.params import ParamState
from thinwire.terminal import in_bytes, say

_MOST_RANKS = 4096


@dataclass(frozen=True)
class Projection:
    name: str
    ranks: int
    bytes: int
    """That a rank sends in a step, with the headers of its messages."""
    seconds: float
    """That the link is busy with a step, before any overlap with computing."""


@dataclass(frozen=True, kw_only=True)
class Model(links.LinkFlags, Benchmark):
    """Project a rank's traffic on any number of ranks, by the cost model. It runs nothing."""

    methods: Specs = ("dense", "int4", "dgc", "thin")
    """The methods to project."""
    ranks: Annotated[tuple[int, ...], arg(aliases=["-n"])] = (2, 4, 16, 64, 256)
    """Numbers of ranks, each with a link of its own."""
    link: Annotated[str, arg(metavar="SPEED")] = "1gbit"
    """The speed of each link."""
    encoder: Encoder = field(default_factory=Encoder)

    COLUMNS = ("", "ranks", "bytes a step", "on the link")

    def run(self) -> list[Projection]:
        self.encoder.check()
        if not all(2 <= ranks <= _MOST_RANKS for ranks in self.ranks):
            raise UsageError(f"-n must be from 2 to {_MOST_RANKS}")
        link = Link(links.parse_rate(self.link) / 8, self.delay_seconds)
        setting = self.describe_link()
        say(f"projected, not measured: {self.encoder.parameters:,} parameters, over {setting}")
        with torch.device("meta"):
            named = list(self.encoder.build().named_parameters())
        results = []
        for spec, ranks in itertools.product(self.methods, self.ranks):
            params = [ParamState(name, tensor) for name, tensor in named]
            channel = Channel(Membership(dist.ProcessGroup(dist.HashStore(), 0, ranks)))
            context = Context(params, channel, reference, Training(discovered=True))
            if not (traffic := parse_method(spec)._traffic(context)):
                advice = "measure it with `thinwire bench`"
                raise UsageError(f"the cost model does not cover {spec}; {advice}")
            results.append(Projection(spec, ranks, round(traffic.bytes), link.seconds_for(traffic)))
        return results

    def row(self, result: Projection) -> list[str]:
        milliseconds = f"{result.seconds * 1000:,.1f} ms"
        return [result.name, str(result.ranks), in_bytes(result.bytes), milliseconds]
