"""Compression methods as objects: `DGC(density=0.01)` is the spec "dgc:density=0.01"."""

from thinwire.sync.methods.automatic import Auto
from thinwire.sync.methods.baselines import (
    INCEPTIONN,
    QSGD,
    Adaq,
    EFSignSGD,
    Natural,
    OneBit,
    RandomK,
    SignSGD,
    Signum,
    Sketch,
    TernGrad,
    Threshold,
    U8bit,
)
from thinwire.sync.methods.custom import Custom
from thinwire.sync.methods.lockstep import Lockstep
from thinwire.sync.methods.options import Method
from thinwire.sync.methods.recommended import (
    BF16,
    DGC,
    FP16,
    Dense,
    Int4,
    Int8,
    PowerSGD,
    Sign,
    TopK,
)
from thinwire.sync.methods.spec import family, parse_method, rules_in
from thinwire.sync.methods.updates import DeMo, DiLoCo, OneBitAdam, SparseLoCo, Thin

__all__ = [
    "BF16",
    "DGC",
    "FP16",
    "INCEPTIONN",
    "QSGD",
    "Adaq",
    "Auto",
    "Custom",
    "DeMo",
    "Dense",
    "DiLoCo",
    "EFSignSGD",
    "Int4",
    "Int8",
    "Lockstep",
    "Method",
    "Natural",
    "OneBit",
    "OneBitAdam",
    "PowerSGD",
    "RandomK",
    "Sign",
    "SignSGD",
    "Signum",
    "Sketch",
    "SparseLoCo",
    "TernGrad",
    "Thin",
    "Threshold",
    "TopK",
    "U8bit",
    "family",
    "parse_method",
    "rules_in",
]
