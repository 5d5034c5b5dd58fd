"""Bring every rank's wire state to rank 0, for a library in which only that rank writes."""

import torch
import torch.distributed as dist

from thinwire.adapters.packing import pack, tensor_of, unpack
from thinwire.adapters.residuals import State
from thinwire.basics.waiting import waiting_for_ranks
from thinwire.comm import membership
from thinwire.comm.agreement import all_arrive, poll

_LEAVING_SECONDS = 5
"""Ranks leave a barrier at about the same time."""


def gather_states(state: State, *, from_all: bool) -> list[State]:
    """On rank 0, copies of all ranks' states, or else of its own without communicating."""
    rank, ranks = membership.current().place
    if rank == 0:
        own = unpack(pack(state, "wire"))
        return [own, *(_receive(other) for other in range(1, ranks) if from_all)]
    if from_all:
        data = tensor_of(pack(state, "wire"))
        for message in (torch.tensor([len(data)], device="cpu"), data):
            dist.send(message, 0, membership.current().cpu_group())
    return []


def _receive(rank: int) -> State:
    length = torch.zeros(1, dtype=torch.int64, device="cpu")
    dist.recv(length, rank, membership.current().cpu_group())
    data = torch.empty(int(length), dtype=torch.uint8, device="cpu")
    dist.recv(data, rank, membership.current().cpu_group())
    return unpack(data.numpy().tobytes())


class SaveRendezvous:
    """Whether all ranks join a save. It goes through the store: a collective cannot be called off.

    They may never come: after an exception on one rank, or where a script saves on rank 0 alone.
    The call's number is in the store too, so a rank that missed one is in step for the next.
    """

    @waiting_for_ranks("a checkpoint's save")
    def __init__(self, patience: float) -> None:
        store = membership.current().store()
        assert store is not None
        self._store, self._ranks = store, membership.current().size
        self._number = self._current()
        if store.check([self._key("outcome")]):
            # This rank is late for that call, unless the others are only about to end it.
            poll(lambda: self._current() != self._number, _LEAVING_SECONDS)
            self._number = self._current()
        this_call = dist.PrefixStore(f"save/{self._number}", store)
        self.is_complete = all_arrive(this_call, self._ranks, patience)
        if self.is_complete:
            self.end()

    def end(self) -> bool:
        """Whether all came, if only late. Unless it is complete, call this after a barrier."""
        self._store.compare_set("save", self._number, str(int(self._number) + 1))
        return self._store.add(self._key("present"), 0) == self._ranks

    def _current(self) -> str:
        return self._store.compare_set("save", "", "0").decode()

    def _key(self, name: str) -> str:
        return f"save/{self._number}/{name}"
