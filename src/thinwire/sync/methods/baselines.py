"""Published methods, as GRACE catalogues them. They treat vectors as they do matrices."""

import dataclasses
from dataclasses import dataclass

from thinwire import codecs
from thinwire.codecs import KernelCodec
from thinwire.kernels.layout import GROUP
from thinwire.sync.methods.codec_method import CodecMethod
from thinwire.sync.methods.options import COUNT, FRACTION, SWITCH, Range, between, one_of, option
from thinwire.sync.reducers.feedback import ErrorFeedback, RunningMean

_MAGNITUDE = between(1e-25, 1e25)
_MOMENTUM = Range(float, "a number in [0, 1)", lambda value: 0 <= value < 1)
_TIES = one_of("positive", "alternate")
_BLOCK = Range(int, f"a multiple of {GROUP}, or 0", lambda value: value >= 0 and not value % GROUP)


@dataclass(frozen=True, kw_only=True)
class _Random(CodecMethod):
    seed: int | None = option(None, COUNT, "varies its random choices")


@dataclass(frozen=True, kw_only=True)
class RandomK(_Random):
    """Entries at random positions, the same on every rank (Stich et al., 2018)."""

    name = "randomk"
    density: float = option(0.3, FRACTION, "fraction of entries to send")
    unbiased: bool = option(False, SWITCH, "divide them by the density, in place of a residual")

    def _codec(self) -> KernelCodec:
        return codecs.AtRandom(density=self.density, scaled=self.unbiased, seed=self.seed or 0)


@dataclass(frozen=True, kw_only=True)
class Threshold(CodecMethod):
    """Every entry that reaches a fixed magnitude (Strom, 2015)."""

    name = "threshold"
    threshold: float = option(0.01, _MAGNITUDE, "the least magnitude to send")

    def _codec(self) -> KernelCodec:
        return codecs.AboveThreshold(threshold=self.threshold)


@dataclass(frozen=True, kw_only=True)
class SignSGD(CodecMethod):
    """A majority vote on signs (Bernstein et al., 2018). Every entry of the result is 1 or -1."""

    name = "signsgd"
    ties: str = option(
        "positive", _TIES, "positive, or alternate: better on an even number of ranks"
    )

    def _codec(self) -> KernelCodec:
        return codecs.Vote(alternates=self.ties == "alternate")


@dataclass(frozen=True, kw_only=True)
class Signum(SignSGD):
    """The same vote, on the signs of each rank's momentum (Bernstein et al., 2018)."""

    name = "signum"
    momentum: float = option(0.9, _MOMENTUM, "the running mean's decay in each step")

    def _feedback(self) -> ErrorFeedback:
        return RunningMean(decay=self.momentum)


@dataclass(frozen=True, kw_only=True)
class EFSignSGD(CodecMethod):
    """Signs times the tensor's mean magnitude (Karimireddy et al., 2019)."""

    name = "efsignsgd"
    lr: float = option(0.1, between(1e-12, 1e12), "the residual is kept in steps of this rate")

    def _codec(self) -> KernelCodec:
        return codecs.ScaledSigns()

    def _feedback(self) -> ErrorFeedback:
        feedback = super()._feedback()
        return dataclasses.replace(feedback, rate=self.lr) if self._feeds_back() else feedback


@dataclass(frozen=True, kw_only=True)
class OneBit(CodecMethod):
    """Signs, each standing for the mean of its entries (Seide et al., 2014)."""

    name = "onebit"

    def _codec(self) -> KernelCodec:
        return codecs.SignMeans()


@dataclass(frozen=True, kw_only=True)
class QSGD(_Random):
    """Random rounding to even steps of a block's norm (Alistarh et al., 2017)."""

    name = "qsgd"
    levels: int = option(127, between(1, 32767), "steps on each side of zero: 127 take 8 bits")
    block: int = option(128, _BLOCK, "entries that share a norm, or 0 for the whole tensor")

    def _codec(self) -> KernelCodec:
        return codecs.NormLevels(top=self.levels, block=self.block, seed=self.seed or 0)


@dataclass(frozen=True, kw_only=True)
class TernGrad(_Random):
    """Random rounding to -1, 0 or 1 times the clipped peak (Wen et al., 2017)."""

    name = "terngrad"

    def _codec(self) -> KernelCodec:
        return codecs.Ternary(seed=self.seed or 0)


@dataclass(frozen=True, kw_only=True)
class Natural(_Random):
    """Random rounding to a power of two, in 8 bits (Horváth et al., 2019)."""

    name = "natural"

    def _codec(self) -> KernelCodec:
        return codecs.Powers(seed=self.seed or 0)


@dataclass(frozen=True, kw_only=True)
class Adaq(CodecMethod):
    """The largest entries of each sign, as their mean (Dryden et al., 2016)."""

    name = "adaq"
    density: float = option(0.3, FRACTION, "fraction of each sign's entries to send")

    def _codec(self) -> KernelCodec:
        return codecs.TailMeans(density=self.density)


@dataclass(frozen=True, kw_only=True)
class Sketch(CodecMethod):
    """Each entry as the mean of its quantile (Jiang et al., 2018)."""

    name = "sketch"
    quantiles: int = option(64, between(2, 65536), "bins: 64 take 6 bits")

    def _codec(self) -> KernelCodec:
        return codecs.Quantiles(bins=self.quantiles)


@dataclass(frozen=True, kw_only=True)
class U8bit(CodecMethod):
    """An 8-bit code that spans six decades below the tensor's peak (Dettmers, 2015)."""

    name = "u8bit"

    def _codec(self) -> KernelCodec:
        return codecs.Decades()


@dataclass(frozen=True, kw_only=True)
class INCEPTIONN(CodecMethod):
    """0, 8, 16 or 32 bits an entry, by its magnitude (Li et al., 2018)."""

    name = "inceptionn"
    error_bound: float = option(2**-10, _MAGNITUDE, "no entry is off by as much as this")

    def _codec(self) -> KernelCodec:
        return codecs.Tiers(bound=self.error_bound)
