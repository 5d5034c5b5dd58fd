"""The methods that act on the optimizer's updates."""

import math
from dataclasses import dataclass

import torch

from thinwire.codecs import Blocks, Halves, KernelCodec, NormSigns, TileCosines, TileLargest
from thinwire.comm.costs import Traffic
from thinwire.errors import UsageError
from thinwire.sync.context import Context
from thinwire.sync.methods.codec_method import COLLECTIVES
from thinwire.sync.methods.options import (
    AT_LEAST_ONE,
    COUNT,
    FRACTION,
    POSITIVE,
    Method,
    Range,
    between,
    one_of,
    option,
)
from thinwire.sync.reducers.codec import CodecReducer
from thinwire.sync.reducers.dense import DenseReducer
from thinwire.sync.reducers.feedback import ErrorFeedback, NoFeedback
from thinwire.sync.strategy import Strategy
from thinwire.sync.updates import thin
from thinwire.sync.updates.outer import OuterOptimizer
from thinwire.sync.updates.replaced_step import DecoupledMomentum, OneBitMomentum

_SHARE = between(0.0, 1.0)
_HALVINGS = Range(float, "a number from 1/64 to 1", lambda value: 1 / 64 <= value <= 1)
_EXCHANGES = one_of("allgather", "alltoall")
_INTERVAL = "optimizer steps between a parameter's exchanges"
_ROUNDED: dict[int, KernelCodec] = {16: Halves(torch.bfloat16), 8: Blocks(8), 4: Blocks(4)}


def _among(*numbers: int) -> Range:
    return Range(int, one_of(*map(str, numbers)).wording, lambda value: value in numbers)


@dataclass(frozen=True, kw_only=True)
class _OnUpdates(Method):
    takes_whole_model = True


@dataclass(frozen=True, kw_only=True)
class Thin(_OnUpdates):
    """The largest updates' signs, sent while the next step runs."""

    name = "thin"
    density: float = option(0.125, _HALVINGS, "fraction of entries to send, to the nearest 1/2^n")
    interval: int = option(2, between(1, 1000), _INTERVAL)
    beta: float = option(0.6, _SHARE, "the share of its unsent updates that a rank keeps each time")
    outer_lr: float = option(1.5, POSITIVE, "the rate at which the mean is applied")
    exchange: str | None = option(None, _EXCHANGES, _EXCHANGES.wording)

    @property
    def _ways(self) -> int:
        return 2 ** round(-math.log2(self.density))

    def _strategy(self, context: Context) -> Strategy:
        rule = thin.ThinSync(
            context,
            ways=self._ways,
            interval=self.interval,
            rate=self.outer_lr,
            kept=self.beta,
            collective=COLLECTIVES[self.exchange],
        )
        return Strategy(None, rule)

    def _traffic(self, plan: Context) -> Traffic:
        return thin.plan(plan, self._ways, self.interval, COLLECTIVES[self.exchange])[1]


@dataclass(frozen=True, kw_only=True)
class DiLoCo(_OnUpdates):
    """Local steps, then an outer one (Douillard et al., 2023), streamed if you like (2025)."""

    name = "diloco"
    interval: int = option(30, AT_LEAST_ONE, _INTERVAL)
    outer_lr: float = option(0.7, POSITIVE, "the outer optimizer's rate")
    momentum: float = option(
        0.9, _SHARE, "its Nesterov momentum; 0 with outer_lr=1 is a plain mean"
    )
    fragments: int = option(1, AT_LEAST_ONE, "parts of the model, which take turns")
    overlap: int = option(0, COUNT, "steps that training goes on while a fragment travels")
    mix: float = option(0.5, _SHARE, "the share of its own weights that a rank then keeps")
    bits: int = option(32, _among(32, 16, 8, 4), "for each entry: 32, 16, 8 or 4")

    def __post_init__(self) -> None:
        super().__post_init__()
        for key, value in (("fragments", self.fragments), ("overlap", self.overlap)):
            if value > self.interval:
                raise UsageError(f"diloco: {key} must be at most the interval, {self.interval}")

    def _strategy(self, context: Context) -> Strategy:
        codec = _ROUNDED.get(self.bits)
        rule = OuterOptimizer(
            CodecReducer(context, codec, feedback=NoFeedback()) if codec else DenseReducer(context),
            self.name,
            interval=self.interval,
            rate=self.outer_lr,
            momentum=self.momentum,
            fragments=self.fragments,
            overlap=self.overlap,
            mix=self.mix,
        )
        return Strategy(None, rule)


@dataclass(frozen=True, kw_only=True)
class SparseLoCo(_OnUpdates):
    """Local steps, then the largest changes at 2 bits, with feedback (Sarfi et al., 2025)."""

    name = "sparseloco"
    interval: int = option(15, AT_LEAST_ONE, _INTERVAL)
    density: float = option(0.03125, FRACTION, "fraction of each 64×64 tile to send")
    beta: float = option(0.95, _SHARE, "the residual's decay in each exchange")
    outer_lr: float = option(1.0, POSITIVE, "the rate at which the mean is applied")
    exchange: str = option("allgather", _EXCHANGES, _EXCHANGES.wording)

    def _strategy(self, context: Context) -> Strategy:
        codec, feedback = TileLargest(density=self.density), ErrorFeedback(decay=self.beta)
        collective = COLLECTIVES[self.exchange]
        averaging = CodecReducer(context, codec, feedback=feedback, collective=collective)
        rule = OuterOptimizer(averaging, self.name, interval=self.interval, rate=self.outer_lr)
        return Strategy(None, rule)


@dataclass(frozen=True, kw_only=True)
class DeMo(_OnUpdates):
    """Decoupled momentum: its largest cosine coefficients, then a sign step (Peng et al., 2024)."""

    name = "demo"
    k: int = option(32, AT_LEAST_ONE, "coefficients to send from each 64×64 tile")
    beta: float = option(0.999, _SHARE, "the momentum's decay in each step")

    def _strategy(self, context: Context) -> Strategy:
        codec, feedback = TileCosines(count=self.k), ErrorFeedback(decay=self.beta)
        gathering = CodecReducer(context, codec, feedback=feedback, collective="all-gather")
        return Strategy(None, DecoupledMomentum(gathering, self.name))


@dataclass(frozen=True, kw_only=True)
class OneBitAdam(_OnUpdates):
    """Dense at first, then signs of Adam's momentum, its variance frozen (Tang et al., 2021)."""

    name = "onebit-adam"
    freeze_step: int = option(1000, AT_LEAST_ONE, "dense steps, in which Adam finds its variance")

    def _strategy(self, context: Context) -> Strategy:
        signs = CodecReducer(context, NormSigns(), collective="all-to-all")
        rule = OneBitMomentum(signs, self.name, freeze_step=self.freeze_step)
        return Strategy(DenseReducer(context), rule)
