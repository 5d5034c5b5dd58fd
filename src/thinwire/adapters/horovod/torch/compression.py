"""`hvd.Compression`, and the thinwire method behind whatever a script passes as `compression=`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from thinwire.adapters.horovod.own_compressor import OwnCompressor
from thinwire.codecs.custom import Codec
from thinwire.errors import UsageError
from thinwire.sync.methods.options import Method
from thinwire.sync.methods.spec import parse_method


class Compressor:
    """The base of a script's own compressors. Ranks reduce the tensor that `compress` returns."""

    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, Any]:
        raise NotImplementedError("a compressor must define compress(tensor)")

    @staticmethod
    def decompress(tensor: Tensor, ctx: Any) -> Tensor:
        raise NotImplementedError("a compressor must define decompress(tensor, ctx)")


class NoneCompressor(Compressor):
    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, Any]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Tensor, ctx: Any) -> Tensor:
        return tensor


class FP16Compressor(Compressor):
    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, Any]:
        return tensor.to(torch.float16) if tensor.is_floating_point() else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: Tensor, ctx: Any) -> Tensor:
        return tensor.to(ctx)


class Compression:
    none = NoneCompressor
    fp16 = FP16Compressor


def is_compression(thing: object) -> bool:
    return (
        isinstance(thing, str | Method | Codec)
        or hasattr(thing, "_as_method")
        or is_compressor(thing)
    )


def is_compressor(thing: object) -> bool:
    return hasattr(thing, "compress") and hasattr(thing, "decompress")


def method_for(compression: Any) -> Method | None:
    """None stands for no choice, which `thinwire run --compress` may then make."""
    kind = compression if isinstance(compression, type) else type(compression)
    if compression is None or kind is NoneCompressor:
        return None
    if kind is FP16Compressor:
        return parse_method("fp16")
    if hasattr(compression, "_as_method"):
        return parse_method(compression._as_method())
    if is_compressor(compression):
        return OwnCompressor(compressor=compression)
    if not isinstance(compression, str | Method | Codec | Mapping):
        raise UsageError(
            "compression takes hvd.Compression.none or .fp16, an object with compress() and "
            "decompress(), a GRACE communicator, or a thinwire spec such as 'int4'; got "
            f"{compression!r}"
        )
    return parse_method(compression)
