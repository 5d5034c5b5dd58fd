"""A hash of what a value holds, which unlike pickle's bytes is the same in every process."""

import copyreg
import enum
import hashlib
import os
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from thinwire.basics.tensors import bytes_of

Piece = str | bytes | memoryview


def digest(value: Any) -> str:
    return Digester().digest(value)


class Digester:
    def __init__(self) -> None:
        self._ancestors: set[int] = set()

    def digest(self, value: Any) -> str:
        total = hashlib.sha256()
        for piece in self.pieces(value):
            data = piece.encode(errors="surrogatepass") if isinstance(piece, str) else piece
            total.update(b"%d:" % len(data))
            total.update(data)
        return total.hexdigest()[:32]

    def pieces(self, value: Any) -> Iterator[Piece]:
        if value is None or isinstance(value, int | float | complex | range | enum.Enum):
            yield repr(value)
        elif isinstance(value, bytes | bytearray | memoryview):
            yield bytes(value)
        elif isinstance(value, str | os.PathLike):
            yield repr(os.fspath(value))
        elif isinstance(value, Tensor):
            yield f"{value.dtype}{tuple(value.shape)}"
            yield bytes_of(value.detach().to_dense().resolve_conj().cpu().contiguous())
        elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            yield from (f"{value.dtype}{value.shape}", value.tobytes())
        elif id(value) not in self._ancestors:
            self._ancestors.add(id(value))
            yield f"{type(value).__name__}("
            for part in self.parts(value):
                yield from self.pieces(part)
            yield ")"
            self._ancestors.remove(id(value))

    def parts(self, value: Any) -> Iterable[Any]:
        if isinstance(value, Mapping):
            return sorted(value.items(), key=lambda pair: digest(pair[0]))
        if isinstance(value, set | frozenset):
            return sorted(value, key=digest)
        if isinstance(value, list | tuple | np.ndarray):
            return value
        if isinstance(value, type | types.ModuleType | types.FunctionType):
            return [value.__name__]
        if hasattr(value, "getbands"):  # A Pillow image, whose pixels are not in its attributes.
            return value.mode, value.size, value.tobytes()
        try:
            # What pickle would keep of it: that covers slots, dates, patterns and data frames.
            reduce = copyreg.dispatch_table.get(type(value))
            recipe = reduce(value) if reduce else value.__reduce_ex__(4)
        except Exception:
            return self.parts_of_opaque(value)
        if isinstance(recipe, str):
            return [recipe]
        return [*recipe[1:3], *(list(items) for items in recipe[3:5] if items)]

    def parts_of_opaque(self, value: Any) -> Iterable[Any]:
        return [getattr(value, "__dict__", None)]
