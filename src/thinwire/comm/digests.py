"""Digests of tensors' bits, a megabyte at a time, computed alike on whichever device holds them.

A digest is a pair of multilinear hashes (Lemire and Kaser, 2014): the sum of each 32-bit word times
a random 64-bit key for its position. Whatever the difference between two pieces, they collide with
a chance of at most 2^-66. The keys are public, so this guards against accidents and not attackers.
"""

import functools
import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

PIECE_BYTES = 2**20
_HASHES, _WORD_BYTES = 2, 4


def is_plain(tensor: Tensor) -> bool:
    """Whether its value is simply the bits of its entries, unlike a sparse or sharded tensor's."""
    is_special = tensor.is_quantized or tensor.is_meta or tensor.is_nested
    return type(tensor.detach()) is Tensor and tensor.layout == torch.strided and not is_special


def pieces_of(tensor: Tensor) -> list[Tensor]:
    """Views that cover a plain tensor. They depend on its shape, and not on its strides."""
    if tensor.nbytes <= PIECE_BYTES:
        return [tensor.detach()] if tensor.nbytes else []
    if rows := PIECE_BYTES // (tensor.nbytes // len(tensor)):
        return list(tensor.detach().split(rows))
    return [piece for row in tensor.detach() for piece in pieces_of(row)]


def as_bytes(piece: Tensor) -> Tensor:
    """In row-major order. It is a view if they lie that way."""
    dense = piece.resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def digests(pieces: Sequence[Tensor]) -> Tensor:
    """A row of int64 for each, on the CPU. It waits once for each device."""
    rows = torch.empty(len(pieces), _HASHES, dtype=torch.int64, device="cpu")
    for device in {piece.device for piece in pieces}:
        places = [place for place, piece in enumerate(pieces) if piece.device == device]
        # Filled in place: small results that outlive each product would fragment the heap.
        sums = rows.new_empty(len(places), _HASHES, device=device)
        for place, row in zip(places, sums, strict=True):
            words = _words(pieces[place])
            torch.sum(_keys(device)[:, : len(words)] * words, dim=1, out=row)
        rows[places] = sums.cpu()
    return rows


def digest_of(tensor: Tensor) -> str:
    """Of a whole plain tensor, with its shape and dtype."""
    layout = repr((tuple(tensor.shape), tensor.dtype)).encode()
    return hashlib.shake_128(layout + digests(pieces_of(tensor)).numpy().tobytes()).hexdigest(12)


def _words(piece: Tensor) -> Tensor:
    data = as_bytes(piece)
    if data.storage_offset() % _WORD_BYTES:
        data = data.clone()
    if missing := -len(data) % _WORD_BYTES:
        data = pad(data, (0, missing))
    return data.view(torch.int32)


@functools.cache
def _keys(device: torch.device) -> Tensor:
    """Not from torch's generator, whose numbers may differ between machines and versions."""
    stream = hashlib.shake_128(b"thinwire").digest(_HASHES * 8 * PIECE_BYTES // _WORD_BYTES)
    return torch.frombuffer(bytearray(stream), dtype=torch.int64).view(_HASHES, -1).to(device)
