"""Dense within a machine, and compressed between machines.

A machine's ranks average their gradients, and then act as one party: each runs the same exchange
on the same numbers, but only the first talks to other machines, and passes on what it receives. So
every method works unchanged, and a machine's link carries one rank's traffic.
"""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from thinwire.errors import UsageError
from thinwire.sync import groups
from thinwire.sync.agreement import ask_everyone
from thinwire.sync.channel import Channel, Launch
from thinwire.sync.pipeline import Pipeline, Stages, Until
from thinwire.sync.slots import Bucket

VARIABLE = "THINWIRE_HIERARCHY"


@dataclass(frozen=True)
class _Layout:
    machine: int
    machines: int
    within: dist.ProcessGroup
    on_cpu: dist.ProcessGroup
    """The same ranks, for flags that a GPU would have to be waited for to read."""
    between: dist.ProcessGroup | None
    """Of each machine's first rank, and None on the others."""


_layouts: WeakKeyDictionary[dist.ProcessGroup, _Layout | None] = WeakKeyDictionary()


def channel_for(group: dist.ProcessGroup) -> Channel:
    """Call it on every rank."""
    if group.size() < dist.get_world_size() or not _may_span_shared_machines(group.size()):
        return Channel(group)  # Making a group takes every rank of the job.
    if group not in _layouts:
        _layouts[group] = _find_layout(group)
    return BetweenMachines(group, layout) if (layout := _layouts[group]) else Channel(group)


class BetweenMachines(Channel):
    """It counts the bytes that cross this machine's link."""

    def __init__(self, group: dist.ProcessGroup, layout: _Layout) -> None:
        super().__init__(group)
        self.rank, self.size = layout.machine, layout.machines
        self._within, self._between = Channel(layout.within), layout.between
        self._on_cpu = layout.on_cpu
        self._weight = self._within.size * self.size / group.size()

    def pool(self, bucket: Bucket, *, weighted: bool) -> None:
        """If `weighted`, the mean over machines is the mean over ranks, whatever their sizes."""
        # At once, so that the slow link starts early.
        Pipeline.finish(self._within.average(bucket.buffer))
        if weighted and self._weight != 1:
            bucket.buffer.mul_(self._weight)
        if bucket.grads:  # A machine lacks a gradient only if all of its ranks do.
            flags = [[slot.absent, slot.idle] for slot in bucket.grads]
            on_all = torch.tensor(flags, dtype=torch.uint8, device="cpu")
            dist.all_reduce(on_all, dist.ReduceOp.MIN, self._on_cpu)
            for slot, (absent, idle) in zip(bucket.grads, on_all.bool().tolist(), strict=True):
                slot.absent, slot.idle = absent, idle

    def any_in_party(self, flags: list[bool]) -> list[bool]:
        on_any = torch.tensor(flags, dtype=torch.uint8, device="cpu")
        dist.all_reduce(on_any, dist.ReduceOp.MAX, self._on_cpu)
        return on_any.bool().tolist()

    def use_own_lane(self) -> None:
        """Its groups are its own already."""
        self._outlasts_steps = True

    def _carry(self, launches: Sequence[Launch], result: Tensor, until: Until) -> Stages:
        group = self._between
        works = [launch(group=group, async_op=True) for launch in launches] if group else []
        yield until
        with self.waiting.running():
            for work in works:
                work.wait()
            if self._within.size > 1 and result.numel():
                dist.broadcast(result, group=self._within.group, group_src=0)


def _may_span_shared_machines(ranks: int) -> bool:
    """From what the launcher has told every rank, so that most jobs need not ask each other."""
    setting = os.environ.get(VARIABLE, "")
    if setting not in ("", "0", "1"):
        raise UsageError(f"{VARIABLE} is {setting!r}; 0 compresses between all ranks")
    on_one = os.environ.get("LOCAL_WORLD_SIZE", str(ranks)) == str(ranks)
    one_each = os.environ.get("GROUP_WORLD_SIZE") == str(ranks)
    return setting != "0" and not on_one and not one_each


def _find_layout(group: dist.ProcessGroup) -> _Layout | None:
    names = ask_everyone(
        group,
        os.environ.get("GROUP_RANK") or socket.gethostname(),
        "which ranks share a machine",
        remedy=f"Every rank must compress the model, with the same {VARIABLE}.",
    )
    ranks = dist.get_process_group_ranks(group)
    machines = [
        [rank for rank, name in zip(ranks, names, strict=True) if name == machine]
        for machine in dict.fromkeys(names)
    ]
    if len(machines) in (1, len(ranks)):
        return None
    machines.sort(key=min)
    within = [groups.like(group, members) for members in machines]
    on_cpu = within
    if "cpu" not in dist.get_backend_config(group):
        on_cpu = [groups.like(group, members, "gloo") for members in machines]
    firsts = [min(members) for members in machines]
    between = groups.like(group, firsts)
    own = next(number for number, members in enumerate(machines) if dist.get_rank() in members)
    leads = dist.get_rank() in firsts
    return _Layout(own, len(machines), within[own], on_cpu[own], between if leads else None)
