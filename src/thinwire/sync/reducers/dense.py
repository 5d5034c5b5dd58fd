"""The exact mean."""

from dataclasses import replace

from thinwire.comm.costs import Traffic, traffic_of
from thinwire.comm.pipeline import Stages
from thinwire.sync.context import Context
from thinwire.sync.params import Tensors, joined
from thinwire.sync.strategy import Reducer, Step


class DenseReducer(Reducer):
    def __init__(self, context: Context, *, clip: float | None = None) -> None:
        super().__init__(context)
        self.traits = replace(self.traits, clip=clip)

    def reduce(self, tensors: Tensors, step: Step) -> Stages:
        with joined(tensors) as flat:
            clipped = flat.mul_(step.shrink) if self.traits.clip else flat
            yield from self.context.channel.average(clipped)

    def traffic(self) -> Traffic:
        context = self.context
        return traffic_of("all-reduce", context.nbytes, context.channel.size, context.buckets)
