"""The methods that thinwire recommends, which have fused kernels."""

from dataclasses import dataclass

import torch

from thinwire.codecs import Blocks, Codec, Halves, Largest
from thinwire.sync.dgc import MomentumCorrected
from thinwire.sync.exchange import Exchange, Site, Uncompressed
from thinwire.sync.lowrank import LowRank
from thinwire.sync.memory import Memory, NoMemory
from thinwire.sync.methods.coded import COLLECTIVES, MEMORIES, Coded
from thinwire.sync.options import (
    AT_LEAST_ONE,
    COUNT,
    FRACTION,
    POSITIVE,
    SWITCH,
    Method,
    one_of,
    option,
)
from thinwire.sync.pooled import Pooled
from thinwire.sync.sgd import require_sgd

_VECTORS = Blocks(8)
"""Biases and norms are few and sensitive, so the harsher methods send them at 8 bits."""

_SCOPES = one_of("matrix", "tensor", "global")
_EXCHANGES = one_of("allgather", "broadcast", "alltoall")


@dataclass(frozen=True, kw_only=True)
class _Scalable(Coded):
    def _may_encode_twice(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class Dense(Method):
    """No compression: the baseline, with its bytes counted."""

    name = "dense"

    def _exchange(self, site: Site) -> Exchange:
        return Uncompressed(site)


@dataclass(frozen=True, kw_only=True)
class FP16(Coded):
    """Round to float16."""

    name = "fp16"

    def _codec(self) -> Codec:
        return Halves(torch.float16)


@dataclass(frozen=True, kw_only=True)
class BF16(Coded):
    """Round to bfloat16."""

    name = "bf16"

    def _codec(self) -> Codec:
        return Halves(torch.bfloat16)


@dataclass(frozen=True, kw_only=True)
class Int8(_Scalable):
    """8 bits an entry, scaled in blocks of 128."""

    name = "int8"

    def _codec(self) -> Codec:
        return Blocks(8)


@dataclass(frozen=True, kw_only=True)
class Int4(_Scalable):
    """4 bits an entry, scaled in blocks of 128. It suits any optimizer."""

    name = "int4"

    def _codec(self) -> Codec:
        return Blocks(4)

    def _vectors(self) -> Codec:
        return _VECTORS


@dataclass(frozen=True, kw_only=True)
class Sign(_Scalable):
    """1 bit an entry, scaled in blocks of 128."""

    name = "sign"

    def _codec(self) -> Codec:
        return Blocks(1)

    def _vectors(self) -> Codec:
        return _VECTORS


@dataclass(frozen=True, kw_only=True)
class TopK(Coded):
    """The largest entries (Aji and Heafield, 2017)."""

    name = "topk"
    density: float = option(0.01, FRACTION, "fraction of entries to send")
    scope: str | None = option(None, _SCOPES, "matrix (vectors go as int8), tensor, or global")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.scope == "global" and self.exchange == "alltoall":
            self._refuse("alltoall takes the largest of each slice, so the scope cannot be global")

    def _codec(self) -> Codec:
        return Largest(self.density)

    def _may_encode_twice(self) -> bool:
        return self.scope != "global"

    def _vectors(self) -> Codec | None:
        return _VECTORS if self.scope in (None, "matrix") else None

    def _exchange(self, site: Site) -> Exchange:
        if self.density == 1 and self.gamma is None:
            return Uncompressed(site)
        if self.scope == "global" and site.slots:
            return Pooled(site, super()._exchange)
        return super()._exchange(site)


@dataclass(frozen=True, kw_only=True)
class DGC(Method):
    """Deep Gradient Compression (Lin et al., 2018). For momentum SGD at a moderate rate."""

    name = "dgc"
    density: float = option(0.001, FRACTION, "fraction of entries to send")
    warmup_steps: int = option(0, COUNT, "steps over which the density falls to its final value")
    clip: float | None = option(None, POSITIVE, "gradient norm limit, in place of clip_grad_norm_")
    masking: bool = option(True, SWITCH, "clear an entry's momentum when it is sent")
    exchange: str | None = option(None, _EXCHANGES, _EXCHANGES.wording)

    def _exchange(self, site: Site) -> Exchange:
        require_sgd(site)
        if self.density == 1:
            return Uncompressed(site, clip=self.clip)
        return MomentumCorrected(
            site,
            Largest(self.density),
            vectors=_VECTORS,
            warmup_steps=self.warmup_steps,
            clip=self.clip,
            masking=self.masking,
            collective=COLLECTIVES[self.exchange],
        )


@dataclass(frozen=True, kw_only=True)
class PowerSGD(Method):
    """Low-rank factors of each matrix (Vogels et al., 2019)."""

    name = "powersgd"
    rank: int = option(4, AT_LEAST_ONE, "columns in each factor")
    warmup_steps: int = option(0, COUNT, "steps to send dense first")
    memory: str | None = option(None, MEMORIES, "residual (error feedback) or none")

    def _exchange(self, site: Site) -> Exchange:
        memory = NoMemory() if self.memory == "none" else Memory()
        return LowRank(site, rank=self.rank, warmup_steps=self.warmup_steps, memory=memory)
