"""Hands tensors to the loops that do feedback and encoding in one pass."""

import numpy as np
import torch
from torch import Tensor

from thinwire.kernels import layout
from thinwire.kernels.cpu import picks, quantise, sampled, sparse
from thinwire.kernels.cpu.floats import Array
from thinwire.kernels.interface import Drift, Factor, Feed, Normalised, Sampling
from thinwire.kernels.reference.bits import key_of

_EMPTY = np.empty(0, np.float32)


def accumulate(feed: Feed) -> Tensor:
    return torch.tensor(quantise.accumulate(*_inputs(feed)))


def absorb(received: Tensor, feed: Feed) -> None:
    if not quantise.accumulate(received.numpy(), feed.residual.numpy(), _scalar(1.0)):
        feed.grad[0] = np.nan


def encode_halves(feed: Feed, payload: Tensor, dtype: torch.dtype) -> None:
    codes = layout.halves_field(payload, feed.grad.numel(), torch.int16).numpy()
    quantise.encode_halves(*_inputs(feed), codes, dtype == torch.bfloat16)


def decode_halves(payloads: Tensor, out: Tensor, weight: Factor, dtype: torch.dtype) -> None:
    codes = layout.halves_field(payloads, out.numel(), torch.int16).numpy()
    quantise.decode_halves(codes, out.numpy(), _scalar(weight), dtype == torch.bfloat16)


def encode_blocks(feed: Feed, payload: Tensor, bits: int) -> None:
    scales, codes = map(_array, layout.blocks_fields(payload, feed.grad.numel(), bits))
    if bits == 1:
        quantise.encode_signs(*_inputs(feed), scales, codes.view(np.uint64))
    else:
        quantise.encode_integers(*_inputs(feed), scales, codes, bits)


def decode_blocks(payloads: Tensor, out: Tensor, weight: Factor, bits: int) -> None:
    scales, codes = map(_array, layout.blocks_fields(payloads, out.numel(), bits))
    if bits == 1:
        quantise.decode_signs(scales, codes.view(np.uint64), out.numpy(), _scalar(weight))
    else:
        quantise.decode_integers(scales, codes, out.numpy(), _scalar(weight), bits)


def encode_sparse(feed: Feed, payload: Tensor, count: int) -> None:
    grad, residual, gain = _inputs(feed)
    velocity, masking = _EMPTY, False
    rates: tuple[Factor, ...] = (0.0, 0.0, 1.0)
    if momentum := feed.momentum:
        velocity, masking = momentum.velocity.numpy(), momentum.masking
        rates = (momentum.decay, momentum.carry, momentum.boost)
    fields = map(_array, layout.sparse_fields(payload, grad.size, count))
    sparse.encode(grad, residual, velocity, (gain, *map(_scalar, rates)), masking, *fields)


def decode_sparse(payloads: Tensor, out: Tensor, weight: Factor, count: int) -> None:
    fields = map(_array, layout.sparse_fields(payloads, out.numel(), count))
    sparse.decode(*fields, out.numpy(), _scalar(weight))


def encode_picks(source: Tensor | Drift, payload: Tensor, ways: int) -> None:
    drift = source if isinstance(source, Drift) else (source, source[:0])
    fields = _picks(payload, len(drift[0]), ways)
    picks.encode(*map(_array, drift), *fields, layout.pick_bits(ways))


def add_picks(payloads: Tensor, out: Tensor, weight: float, ways: int) -> None:
    fields = _picks(payloads, len(out), ways)
    picks.add(*fields, out.numpy(), _scalar(weight), layout.pick_bits(ways))


def settle_picks(
    drift: Drift, sent: Tensor, agreed: Tensor, weight: float, kept: float, ways: int
) -> None:
    rows = (_picks(each, len(drift.own), ways) for each in (sent, agreed))
    rates = _scalar(weight), _scalar(kept)
    picks.settle(*map(_array, drift), *rows, *rates, layout.pick_bits(ways))


def measure(grad: Tensor, columns: int, seed: int, squares: Tensor, sketch: Tensor) -> None:
    sampled.measure(grad.numpy(), columns, key_of(seed), squares.numpy(), sketch.numpy())


def encode_sampled(
    residual: Tensor,
    steps: Normalised,
    boost: float,
    received: Tensor,
    sampling: Sampling,
    payload: Tensor,
) -> None:
    rows, terms = np.ascontiguousarray(received.numpy()), _terms(steps)
    sampled.encode(residual.numpy(), terms, _scalar(boost), rows, _draw(sampling), payload.numpy())


def add_sampled(
    target: Tensor,
    kept: float,
    steps: Normalised | None,
    payloads: Tensor,
    weight: Factor,
    sampling: Sampling,
) -> None:
    rows, terms = np.ascontiguousarray(payloads.numpy()), _terms(steps)
    sampled.add(target.numpy(), _scalar(kept), terms, rows, _scalar(weight), _draw(sampling))


def _terms(steps: Normalised | None) -> sampled.Terms:
    if steps is None:
        return _EMPTY, _EMPTY, 0, _scalar(0), _scalar(0), _scalar(0)
    scalars = _scalar(steps.gain), _scalar(steps.eps), _scalar(steps.limit)
    return steps.grad.numpy(), steps.deviations.numpy(), steps.columns, *scalars


def _draw(sampling: Sampling) -> sampled.Draw:
    ways, choices, seed, start = sampling
    return ways, choices, layout.sampled_bits(choices), key_of(seed), start


def _picks(payloads: Tensor, numel: int, ways: int) -> tuple[Array, ...]:
    # One layout of array, so that each kernel compiles once. The copy is a fiftieth of the weights.
    fields = layout.picks_fields(payloads, numel, ways)
    return tuple(_array(field.contiguous()) for field in fields)


def _inputs(feed: Feed) -> tuple[Array, Array, np.float32]:
    return feed.grad.numpy(), feed.residual.numpy(), _scalar(feed.gain)


def _scalar(factor: Factor) -> np.float32:
    return np.float32(float(factor))


def _array(field: Tensor) -> Array:
    # NumPy has no bfloat16, so the loops see its bits.
    return (field.view(torch.int16) if field.dtype == torch.bfloat16 else field).numpy()
