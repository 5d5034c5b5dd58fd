"""Time feedback, encoding and decoding of one tensor, beside a plain copy of it."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from thinwire.codecs import Codec, Largest, Occasion
from thinwire.errors import UsageError
from thinwire.kernels import Kernels, Momentum
from thinwire.sync.exchange import Step
from thinwire.sync.memory import Memory
from thinwire.sync.methods import METHODS
from thinwire.sync.methods.coded import Coded
from thinwire.sync.methods.core import DGC
from thinwire.sync.slots import Slot
from thinwire.sync.spec import parse_method

COPY = "memory copy"
WITH_KERNELS = tuple(name for name, kind in METHODS.items() if issubclass(kind, Coded | DGC))

_LABELS = {"dgc": "dgc 0.1%", "topk": "topk 1%"}
_SETTLING_ROUNDS = 2


@dataclass(frozen=True, kw_only=True)
class KernelResult:
    name: str
    seconds: float
    """The median over rounds."""
    copies: float
    """`seconds` over that of the copy."""
    bits: float
    """In the last round's payload, for each entry."""


def time_kernels(
    kernels: Kernels, specs: Sequence[str], numel: int, rounds: int
) -> list[KernelResult]:
    """On one thread. Each round has a new gradient, and state carries over as in training."""
    torch.set_num_threads(1)
    fresh, grad, target = torch.empty(numel), torch.empty(numel), torch.zeros(numel)
    work: dict[str, Callable[[], Tensor]] = {COPY: functools.partial(target.copy_, grad)}
    work |= {_LABELS.get(spec, spec): _round_trip(kernels, spec, grad) for spec in specs}
    seconds: dict[str, list[float]] = {name: [] for name in work}
    sent = {}
    random = torch.Generator().manual_seed(0)
    for _ in range(_SETTLING_ROUNDS + rounds):
        fresh.normal_(generator=random)
        for name, run in work.items():
            grad.copy_(fresh)
            started = time.perf_counter()
            sent[name] = run().nbytes
            seconds[name].append(time.perf_counter() - started)
    medians = {name: statistics.median(each[_SETTLING_ROUNDS:]) for name, each in seconds.items()}
    return [
        KernelResult(
            name=name, seconds=median, copies=median / medians[COPY], bits=8 * sent[name] / numel
        )
        for name, median in medians.items()
    ]


def _round_trip(kernels: Kernels, spec: str, grad: Tensor) -> Callable[[], Tensor]:
    method, slot, momentum = parse_method(spec), Slot("", grad), None
    codec: Codec
    if isinstance(method, DGC):
        codec, memory, velocity = Largest(method.density), Memory(), torch.zeros_like(grad)
        momentum = Momentum(
            velocity=velocity, decay=0.9, carry=0.9, boost=1.0, masking=method.masking
        )
    elif isinstance(method, Coded):
        codec, memory = method._codec(), method._memory()
    else:
        raise UsageError(f"{method.name} has no kernel of its own; time it with `thinwire bench`")
    memory.keep_for(slot)
    room, steps = torch.zeros(codec.size(len(grad)), dtype=torch.uint8), itertools.count()

    def run() -> Tensor:
        step = Step(next(steps), 1.0)
        now = codec.on(Occasion(step=step.index))
        with memory.feed(slot, grad, step, momentum) as feed:
            used = now.encode(kernels, feed, room)
        payload = room if used is None else used
        now.decode(kernels, payload[None], grad, 1.0)
        return payload

    return run
