"""Tensor to bytes and back. A codec holds settings; state and communication live elsewhere."""

from thinwire.codecs.base import Codec
from thinwire.codecs.quantisers import Blocks, Halves
from thinwire.codecs.topk import Largest

__all__ = ["Blocks", "Codec", "Halves", "Largest"]
