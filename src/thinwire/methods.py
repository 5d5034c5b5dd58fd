"""Compression methods as objects: `DGC(density=0.01)` is the spec "dgc:density=0.01"."""

from thinwire.sync.methods import BF16, DGC, FP16, Dense, Int4, Int8, PowerSGD, Sign, TopK
from thinwire.sync.options import Method

__all__ = ["BF16", "DGC", "FP16", "Dense", "Int4", "Int8", "Method", "PowerSGD", "Sign", "TopK"]
