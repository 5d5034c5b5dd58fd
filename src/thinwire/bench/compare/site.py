"""Make runs on this machine, with each rank on an emulated host."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch

from thinwire.bench.compare.crew import Crew, Seat
from thinwire.bench.compare.outcome import Outcome
from thinwire.bench.compare.plan import Trial
from thinwire.bench.links import Host
from thinwire.bench.ranks import free_port
from thinwire.worker import stores

_SERVED = "TORCHELASTIC_USE_AGENT_STORE"

Runner = Callable[[Trial, Path], Outcome]
"""Makes a run, and leaves its logs in the folder."""


def gpus_for(ranks: int) -> list[str]:
    """One for each rank, or none: NCCL does not let ranks share."""
    count, chosen = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    names = chosen.split(",") if chosen else list(map(str, range(count)))
    return names[:ranks] if count >= ranks else []


def place_of(rank: int, machines: int, each: int, master: str, interface: str) -> dict[str, str]:
    """The variables that torchrun would set, but for the port."""
    place = {
        "RANK": rank,
        "WORLD_SIZE": machines * each,
        "LOCAL_RANK": rank % each,
        "LOCAL_WORLD_SIZE": each,
        "GROUP_RANK": rank // each,
        "GROUP_WORLD_SIZE": machines,
        "MASTER_ADDR": master,
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": f"={interface}",
    }
    return {name: str(value) for name, value in place.items()}


def seats_on(hosts: Sequence[Host], gpus: Sequence[str] = ()) -> list[Seat]:
    # NCCL would go round the link.
    detours = {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}
    return [
        Seat(
            rank=rank,
            environment=place_of(rank, len(hosts), 1, hosts[0].address, host.interface)
            | detours
            | ({} if host.holder else {_SERVED: "True"})
            | {"CUDA_VISIBLE_DEVICES": gpus[rank] if gpus else ""},
            counted=host.interface if host.holder else None,
            prefix=host.prefix,
        )
        for rank, host in enumerate(hosts)
    ]


def scratch_in(folder: Path) -> tempfile.TemporaryDirectory[str]:
    """For checkpoints and the like, which many runs would fill a disk with."""
    return tempfile.TemporaryDirectory(
        prefix="scratch-", dir=folder.absolute(), ignore_cleanup_errors=True
    )


def run_here(crew: Crew, trial: Trial, folder: Path) -> Outcome:
    with scratch_in(folder) as name, _meeting_port(crew.seats[0]) as port:
        reports = crew.run(trial, port, folder, Path(name), must_stop=lambda: False)
        return crew.workload.read(reports, folder, Path(name))


@contextmanager
def _meeting_port(first: Seat) -> Iterator[int]:
    """Outside a namespace we serve the store, since rank 0 would listen on every interface."""
    if _SERVED not in first.environment:
        yield free_port()
        return
    listener = stores.listen(first.environment["MASTER_ADDR"], 0)
    assert listener
    store = stores.serve_store(listener, first.environment["MASTER_ADDR"], timedelta(minutes=30))
    yield store.port
