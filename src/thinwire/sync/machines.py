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

import torch.distributed as dist
from torch import Tensor

from thinwire.errors import UsageError
from thinwire.sync.agreement import PATIENCE_SECONDS, ask_everyone
from thinwire.sync.channel import Channel, Launch
from thinwire.sync.pipeline import Pipeline, Stages, Until

VARIABLE = "THINWIRE_HIERARCHY"


@dataclass(frozen=True)
class _Layout:
    machine: int
    machines: int
    within: dist.ProcessGroup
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
        self._weight = self._within.size * self.size / group.size()

    def pool(self, flat: Tensor, *, weighted: bool) -> None:
        """If `weighted`, the mean over machines is the mean over ranks, whatever their sizes."""
        Pipeline.finish(self._within.average(flat))  # At once, so that the slow link starts early.
        if weighted and self._weight != 1:
            flat.mul_(self._weight)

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
        group, os.environ.get("GROUP_RANK") or socket.gethostname(), PATIENCE_SECONDS
    )
    ranks = dist.get_process_group_ranks(group)
    if None in names:
        raise UsageError(
            f"rank {ranks[names.index(None)]} did not say within {PATIENCE_SECONDS:g} s which "
            f"machine it is on. Every rank must compress the model, with the same {VARIABLE}"
        )
    machines = [
        [rank for rank, name in zip(ranks, names, strict=True) if name == machine]
        for machine in dict.fromkeys(names)
    ]
    if len(machines) in (1, len(ranks)):
        return None
    machines.sort(key=min)
    backend = dist.get_backend_config(group)
    groups = [dist.new_group(members, backend=backend) for members in machines]
    firsts = [min(members) for members in machines]
    between = dist.new_group(firsts, backend=backend)
    own = next(number for number, members in enumerate(machines) if dist.get_rank() in members)
    return _Layout(own, len(machines), groups[own], between if dist.get_rank() in firsts else None)
