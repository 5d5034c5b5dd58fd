"""Turns each call into a row of a kernel's table."""

from typing import Any

import torch
from torch import Tensor

from thinwire.kernels import layout
from thinwire.kernels.gpu import blocks, halves, measures, picks, sampled, sparse
from thinwire.kernels.gpu.launching import submit
from thinwire.kernels.gpu.table import FLOATS, Job
from thinwire.kernels.gpu.tiles import TILE
from thinwire.kernels.interface import Drift, Factor, Feed, Normalised, Sampling
from thinwire.kernels.reference.bits import key_of


def absorb(received: Tensor, feed: Feed) -> None:
    submit(halves.absorb, _job(feed.grad, feed.residual, received, 0))


def encode_halves(feed: Feed, payload: Tensor, dtype: torch.dtype) -> None:
    job = _job(feed.grad, feed.residual, payload, FLOATS.index(dtype), feed.gain)
    submit(halves.encode_halves, job)


def decode_halves(payloads: Tensor, out: Tensor, weight: Factor, dtype: torch.dtype) -> None:
    submit(halves.decode_halves, _job(out, None, payloads, FLOATS.index(dtype), weight))


def encode_blocks(feed: Feed, payload: Tensor, bits: int) -> None:
    submit(blocks.encode, _job(feed.grad, feed.residual, payload, bits, feed.gain))


def decode_blocks(payloads: Tensor, out: Tensor, weight: Factor, bits: int) -> None:
    submit(blocks.decode, _job(out, None, payloads, bits, weight))


def encode_sparse(feed: Feed, payload: Tensor, count: int) -> None:
    more: dict[str, Any] = {"spans": sparse.spans_for(feed.grad.numel(), count)}
    if momentum := feed.momentum:
        more |= {
            "velocity": momentum.velocity,
            "decay": _factor(momentum.decay, feed.grad),
            "carry": _factor(momentum.carry, feed.grad),
            "boost": float(momentum.boost),
            "masking": momentum.masking,
        }
    submit(sparse.encode, _job(feed.grad, feed.residual, payload, count, feed.gain, **more))


def decode_sparse(payloads: Tensor, out: Tensor, weight: Factor, count: int) -> None:
    totals = out if out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
    submit(sparse.decode, _job(out, totals, payloads, count, weight, tile=sparse.SEGMENT.value))


def encode_picks(source: Tensor | Drift, payload: Tensor, ways: int) -> None:
    values, shared = source if isinstance(source, Drift) else (source, None)
    tile = picks.BLOCKS.value * ways * layout.GROUP
    submit(picks.encode, _job(values, shared, payload, layout.pick_bits(ways), tile=tile))


def add_picks(payloads: Tensor, out: Tensor, weight: float, ways: int) -> None:
    submit(picks.add, _job(out, None, payloads, layout.pick_bits(ways), weight))


def settle_picks(
    drift: Drift, sent: Tensor, agreed: Tensor, weight: float, kept: float, ways: int
) -> None:
    bits, own_row = layout.pick_bits(ways), sent if sent.numel() else None
    submit(picks.settle, _job(*drift, agreed, bits, weight, sent=own_row, kept=float(kept)))


def measure(grad: Tensor, columns: int, seed: int, squares: Tensor, sketch: Tensor) -> None:
    width, tiles, spans = measures.tiling(grad.numel() // columns, columns)
    job = _job(grad, squares, sketch, width, columns=columns, key=key_of(seed), spans=spans)
    submit(measures.measure, job._replace(tiles=tiles))


def encode_sampled(
    residual: Tensor,
    steps: Normalised,
    boost: float,
    received: Tensor,
    sampling: Sampling,
    payload: Tensor,
) -> None:
    more = _drawn(sampling) | _terms(steps)
    job = _job(residual, None, received, sampling.ways, boost=float(boost), sent=payload, **more)
    submit(sampled.encode, job)


def add_sampled(
    target: Tensor,
    kept: float,
    steps: Normalised | None,
    payloads: Tensor,
    weight: Factor,
    sampling: Sampling,
) -> None:
    more = _drawn(sampling) | (_terms(steps) if steps else {})
    submit(
        sampled.add, _job(target, None, payloads, sampling.ways, weight, kept=float(kept), **more)
    )


def _drawn(sampling: Sampling) -> dict[str, Any]:
    return {
        "tile": sampled.BLOCKS.value * sampling.ways * layout.GROUP,
        "bits": layout.sampled_bits(sampling.choices),
        "key": key_of(sampling.seed),
        "start": sampling.start,
    }


def _terms(steps: Normalised) -> dict[str, Any]:
    grad = steps.grad
    assert grad.is_contiguous(), "the kernels see only its address"
    return {
        "grad": grad,
        "grad_dtype": FLOATS.index(grad.dtype),
        "deviations": steps.deviations,
        "columns": steps.columns,
        "gain": _factor(steps.gain, grad),
        "eps": float(steps.eps),
        "limit": float(steps.limit),
    }


def _job(
    values: Tensor,
    state: Tensor | None,
    payloads: Tensor,
    setting: int,
    factor: Factor = 1.0,
    *,
    tile: int = TILE.value,
    **more: Any,
) -> Job:
    assert values.is_contiguous(), "the kernels see only its address"
    numel, dtype = values.numel(), FLOATS.index(values.dtype)
    ranks, stride = (payloads.size(0), payloads.stride(0)) if payloads.dim() == 2 else (1, 0)
    tiles, factor = layout.ceil_div(numel, tile), _factor(factor, values)
    return Job(tiles, values, numel, dtype, state, payloads, ranks, stride, setting, factor, **more)


def _factor(factor: Factor, values: Tensor) -> Factor:
    """One that is on the device stays there, for the kernel to read."""
    if isinstance(factor, Tensor) and factor.device == values.device:
        return factor.float()
    return float(factor)
