"""Each method's peak memory beyond stock DDP's, beside what it has a right to."""

import ctypes
import dataclasses
import gc
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import thinwire
from thinwire.bench.links import on_loopback
from thinwire.bench.ranks import call_on
from thinwire.bench.workload import SETTLING_STEPS, STOCK, Contender, Encoder

_BUCKET_BYTES = 25 * 2**20
_STATUS = Path("/proc/self/status")
# Large blocks then go straight back to the system, so resident memory follows live tensors.
_EAGER_MALLOC = {"MALLOC_MMAP_THRESHOLD_": "65536"}


@dataclass(frozen=True, kw_only=True)
class MemoryResult:
    """Bytes on rank 0."""

    name: str
    beyond_ddp: int
    state: int
    gathered: int
    """The payloads of all ranks, for one step."""
    allowance: int
    """State, gathered payloads, and two of DDP's default buckets."""


def measure_memory(ranks: int, specs: Sequence[str], encoder: Encoder) -> list[MemoryResult]:
    if not _STATUS.exists():
        raise thinwire.ThinwireError("measuring peak memory needs Linux's /proc")
    hosts, shape = on_loopback(ranks), dataclasses.asdict(encoder)
    stock, *ours = call_on(hosts, _peaks, [STOCK, *specs], shape, **_EAGER_MALLOC)
    return [
        MemoryResult(
            name=spec,
            beyond_ddp=peak - stock[0],
            state=state,
            gathered=gathered,
            allowance=state + gathered + 2 * _BUCKET_BYTES,
        )
        for spec, (peak, state, gathered) in zip(specs, ours, strict=True)
    ]


def _peaks(names: list[str], shape: dict[str, Any]) -> list[tuple[int, int, int]]:
    ranks = thinwire.init().world_size
    # Code and caches cost the same for any model, so they are loaded before measuring.
    for name in names:
        _train(name, Encoder(**shape), ranks)
    peaks = []
    for name in names:
        gc.collect()
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
        before = _resident("VmRSS")
        state, gathered = _train(name, Encoder(**shape), ranks)
        peaks.append((_resident("VmHWM") - before, state, gathered))
    return peaks


def _train(name: str, encoder: Encoder, ranks: int) -> tuple[int, int]:
    """Return the bytes of state, and of one step's gathered payloads."""
    contender = Contender(name, encoder)
    for _ in range(SETTLING_STEPS):
        contender.draw_batch()
        contender.step()
    if contender.wire is None:
        return 0, 0
    stats = contender.wire.stats()
    payload = stats.bytes_sent // stats.steps // (ranks - 1)
    state = sum(tensor.nbytes for tensor in contender.wire.state_dict()["tensors"].values())
    return state, payload * ranks if stats.collective == "all-gather" else 0


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", _STATUS.read_text())[0])
