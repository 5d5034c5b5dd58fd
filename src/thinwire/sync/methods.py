"""The named methods. Each is a short preset over a codec and an exchange."""

from dataclasses import dataclass

import torch

from thinwire.codecs import Blocks, Halves, Largest
from thinwire.sync.dgc import MomentumCorrected
from thinwire.sync.encoded import Encoded
from thinwire.sync.exchange import Exchange, Site, Uncompressed
from thinwire.sync.lowrank import LowRank
from thinwire.sync.options import AT_LEAST_ONE, COUNT, FRACTION, POSITIVE, SWITCH, Method, option
from thinwire.sync.sgd import require_sgd

_VECTORS = Blocks(8)
"""Biases and norms are few and sensitive, so the harsher methods send them at 8 bits."""


@dataclass(frozen=True, kw_only=True)
class Dense(Method):
    """No compression: the baseline, with its bytes counted."""

    name = "dense"

    def _exchange(self, site: Site) -> Exchange:
        return Uncompressed(site)


@dataclass(frozen=True, kw_only=True)
class FP16(Method):
    """Round to float16."""

    name = "fp16"

    def _exchange(self, site: Site) -> Exchange:
        return Encoded(site, Halves(torch.float16))


@dataclass(frozen=True, kw_only=True)
class BF16(Method):
    """Round to bfloat16."""

    name = "bf16"

    def _exchange(self, site: Site) -> Exchange:
        return Encoded(site, Halves(torch.bfloat16))


@dataclass(frozen=True, kw_only=True)
class Int8(Method):
    """8 bits an entry, scaled in blocks of 128."""

    name = "int8"

    def _exchange(self, site: Site) -> Exchange:
        return Encoded(site, Blocks(8))


@dataclass(frozen=True, kw_only=True)
class Int4(Method):
    """4 bits an entry, scaled in blocks of 128. The first choice for AdamW."""

    name = "int4"

    def _exchange(self, site: Site) -> Exchange:
        return Encoded(site, Blocks(4), vectors=_VECTORS)


@dataclass(frozen=True, kw_only=True)
class Sign(Method):
    """1 bit an entry, scaled in blocks of 128."""

    name = "sign"

    def _exchange(self, site: Site) -> Exchange:
        return Encoded(site, Blocks(1), vectors=_VECTORS)


@dataclass(frozen=True, kw_only=True)
class TopK(Method):
    """The largest entries of each tensor."""

    name = "topk"
    density: float = option(0.01, FRACTION, "fraction of entries to send")

    def _exchange(self, site: Site) -> Exchange:
        if self.density == 1:
            return Uncompressed(site)
        return Encoded(site, Largest(self.density), vectors=_VECTORS)


@dataclass(frozen=True, kw_only=True)
class DGC(Method):
    """Deep Gradient Compression (Lin et al., 2018). The first choice for momentum SGD."""

    name = "dgc"
    density: float = option(0.001, FRACTION, "fraction of entries to send")
    warmup_steps: int = option(0, COUNT, "steps over which the density falls to its final value")
    clip: float | None = option(None, POSITIVE, "gradient norm limit, in place of clip_grad_norm_")
    masking: bool = option(True, SWITCH, "clear an entry's momentum when it is sent")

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
        )


@dataclass(frozen=True, kw_only=True)
class PowerSGD(Method):
    """Low-rank factors of each matrix (Vogels et al., 2019)."""

    name = "powersgd"
    rank: int = option(4, AT_LEAST_ONE, "columns in each factor")
    warmup_steps: int = option(0, COUNT, "steps to send dense first")

    def _exchange(self, site: Site) -> Exchange:
        return LowRank(site, rank=self.rank, warmup_steps=self.warmup_steps)


METHODS: dict[str, type[Method]] = {
    method.name: method for method in (Dense, FP16, BF16, Int8, Int4, Sign, TopK, DGC, PowerSGD)
}
