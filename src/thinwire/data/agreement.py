"""Notice ranks whose shares would overlap. Each compares with the first to ask, so none waits."""

import json
from typing import Any

from torch.utils.data import Subset

from thinwire.basics import peers
from thinwire.data.digest import digest
from thinwire.data.position import Position
from thinwire.errors import UsageError

_FIRST_INDICES = 64


def require_one_dataset(name: str, dataset: Any, samples: int | None) -> None:
    chosen = []
    while isinstance(dataset, Subset):
        chosen.append(dataset.indices[:_FIRST_INDICES])
        dataset = dataset.dataset
    if odd := _differs(f"size/{name}", samples):
        problem = f"the dataset has {samples} samples on rank {peers.place()[0]}, but {odd[1]} on"
    elif odd := _differs(f"subset/{name}", digest(chosen)):
        problem = f"the dataset is another Subset on rank {peers.place()[0]} than on"
    else:
        return
    raise UsageError(
        f"{problem} rank {odd[0]}. Give all ranks the same files and the same split; or if each "
        "is meant to have its own, pass shard=False"
    )


def require_one_order(name: str, epoch: int, mark: str) -> None:
    if odd := _differs(f"order/{name}/{epoch}", mark):
        raise UsageError(
            f"ranks {odd[0]} and {peers.place()[0]} put the samples in different orders, so their "
            "shares would overlap. Seed the sampler or generator alike on all ranks; or if the "
            "sampler already gives each rank its share, pass shard=False"
        )


def require_one_start(name: str, loop: int, position: Position) -> None:
    taken = "a later batch" if position.private_to else f"item {sum(position.done.values())}"
    place = f"{taken if position.done else 'the start'} of epoch {position.epoch}"
    if odd := _differs(f"start/{name}/{loop}", place):
        raise UsageError(
            f"rank {peers.place()[0]} began this loop at {place}, but rank {odd[0]} at {odd[1]}, "
            "so they would take different numbers of steps. A batch that is only looked at counts "
            "too: take it on every rank, or from a copy.copy() of the loader"
        )


def _differs(key: str, value: Any) -> tuple[int, Any] | None:
    """The first rank and its value, if that is another."""
    rank, ranks = peers.place()
    if (store := peers.store()) is None or ranks == 1:
        return None
    first, theirs = json.loads(store.compare_set(key, "", json.dumps([rank, value])))
    return None if theirs == value else (first, theirs)
