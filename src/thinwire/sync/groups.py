"""Process groups of thinwire's own. Making one takes every rank of the job."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch.distributed as dist

from thinwire.basics.peers import timeout_of

_lanes: WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup] = WeakKeyDictionary()


def like(parent: dist.ProcessGroup, ranks: Sequence[int], backend: str = "") -> dist.ProcessGroup:
    backend = backend or dist.get_backend_config(parent)
    return dist.new_group(list(ranks), timeout_of(parent), backend)


def lane_beside(group: dist.ProcessGroup) -> dist.ProcessGroup:
    """The same ranks, for exchanges that a script's collectives must not wait for or pair with."""
    if group.size() == 1 or dist.get_process_group_ranks(group) != [*range(dist.get_world_size())]:
        return group
    if group not in _lanes:
        _lanes[group] = like(group, range(group.size()))
    return _lanes[group]
