"""Bring every rank's wire state to rank 0, for a library in which only that rank writes."""

from contextlib import suppress
from datetime import timedelta

import safetensors.torch
import torch
import torch.distributed as dist

from thinwire.adapters.residuals import State, as_tensors, from_tensors
from thinwire.basics import peers


def collect(state: State, patience: float) -> list[State]:
    """On rank 0, copies of all ranks' states, or of its own if the others do not come in time.

    They may never come: after an exception on one rank, or where a script saves on rank 0 alone.
    """
    rank, ranks = peers.place()
    tensors = {name: each.cpu().contiguous().clone() for name, each in as_tensors(state).items()}
    complete = ranks > 1 and _everyone_comes(ranks, patience)
    if rank == 0:
        others = [_receive(other) for other in range(1, ranks) if complete]
        return [from_tensors(each.__getitem__) for each in (tensors, *others)]
    if complete:
        data = torch.frombuffer(bytearray(safetensors.torch.save(tensors)), dtype=torch.uint8)
        for message in (torch.tensor([len(data)], device="cpu"), data):
            dist.send(message, 0, peers.cpu_group())
    return []


def _receive(rank: int) -> dict[str, torch.Tensor]:
    length = torch.zeros(1, dtype=torch.int64, device="cpu")
    dist.recv(length, rank, peers.cpu_group())
    data = torch.empty(int(length), dtype=torch.uint8, device="cpu")
    dist.recv(data, rank, peers.cpu_group())
    return safetensors.torch.load(data.numpy().tobytes())


def _everyone_comes(ranks: int, patience: float) -> bool:
    """A roll call through the store, since a collective cannot be called off.

    The last rank to arrive, or the first to give up, writes the one verdict that all follow. The
    call's number is in the store too, so a rank that missed a call is in step for the next.
    """
    store = peers.store()
    assert store is not None
    call = store.compare_set("roll-call", "", "0").decode()
    verdict = f"roll-call/{call}/verdict"
    is_last = store.add(f"roll-call/{call}/present", 1) == ranks
    if not is_last:
        with suppress(RuntimeError):  # Each kind of store has its own error for a timeout.
            store.wait([verdict], timedelta(seconds=patience))
    outcome = store.compare_set(verdict, "", "all" if is_last else "some")
    store.compare_set("roll-call", call, str(int(call) + 1))
    return outcome == b"all"
