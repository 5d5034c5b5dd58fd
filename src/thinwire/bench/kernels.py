"""Time feedback, encoding and decoding of one tensor, beside a plain copy of it."""

import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from thinwire.codecs import Blocks, Codec, Halves, Largest
from thinwire.kernels import Feed, Kernels, Momentum

COPY = "memory copy"

_CODECS: dict[str, Codec] = {
    "dgc 0.1%": Largest(0.001),
    "topk 1%": Largest(0.01),
    "sign": Blocks(1),
    "int8": Blocks(8),
    "int4": Blocks(4),
    "fp16": Halves(torch.float16),
    "bf16": Halves(torch.bfloat16),
}
_SETTLING_ROUNDS = 2


@dataclass(frozen=True, kw_only=True)
class KernelResult:
    name: str
    seconds: float
    """The median over rounds."""
    copies: float
    """`seconds` over that of the copy."""


def time_kernels(kernels: Kernels, numel: int, rounds: int) -> list[KernelResult]:
    """On one thread. Each round has a new gradient, and state carries over as in training."""
    torch.set_num_threads(1)
    fresh, grad, target = torch.empty(numel), torch.empty(numel), torch.zeros(numel)
    work: dict[str, Callable[[], object]] = {COPY: functools.partial(target.copy_, grad)}
    work |= {name: _round_trip(kernels, name, grad) for name in _CODECS}
    seconds: dict[str, list[float]] = {name: [] for name in work}
    random = torch.Generator().manual_seed(0)
    for _ in range(_SETTLING_ROUNDS + rounds):
        fresh.normal_(generator=random)
        for name, run in work.items():
            grad.copy_(fresh)
            started = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - started)
    medians = {name: statistics.median(each[_SETTLING_ROUNDS:]) for name, each in seconds.items()}
    return [
        KernelResult(name=name, seconds=median, copies=median / medians[COPY])
        for name, median in medians.items()
    ]


def _round_trip(kernels: Kernels, name: str, grad: Tensor) -> Callable[[], None]:
    codec, momentum = _CODECS[name], None
    if name.startswith("dgc"):
        velocity = torch.zeros_like(grad)
        momentum = Momentum(velocity=velocity, decay=0.9, carry=0.9, boost=1.0, masking=True)
    feed = Feed(grad=grad, residual=torch.zeros_like(grad), momentum=momentum)
    payloads = torch.zeros(1, codec.size(len(grad)), dtype=torch.uint8)

    def run() -> None:
        codec.encode(kernels, feed, payloads[0])
        codec.decode(kernels, payloads, grad, 1.0)

    return run
