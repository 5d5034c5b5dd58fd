"""The order of an epoch's samples, before it is dealt to ranks."""

import copy
import itertools
import operator
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from torch.utils import data

from thinwire.basics import peers, randomness
from thinwire.data.dealing import Share
from thinwire.data.digest import digest

Draw = tuple[Any, int]
"""An index, and how often the epoch has had it before: a repeat is augmented afresh."""

_BLOCK = 256
_STATELESS = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
    data.BatchSampler,
    list,
    tuple,
    range,
)


class Order:
    """Its items are draws, or under a custom batch sampler lists of them."""

    def __init__(
        self, loader: "data.DataLoader[Any]", *, shuffle: bool, even: bool, shard: bool
    ) -> None:
        self._sampler: Any = loader.sampler
        self._size, self._drop_last = loader.batch_size or 1, loader.drop_last
        self.is_batched = loader.batch_sampler is not None and loader.batch_size is None
        batches: Any = loader.batch_sampler
        if type(batches) is data.BatchSampler and _is_stock_distributed(batches.sampler):
            self._sampler, self.is_batched = batches.sampler, False
            self._size, self._drop_last = batches.batch_size, batches.drop_last
        elif self.is_batched:
            self._sampler = batches
        self._shuffle, self._even, self._passes = shuffle, even, 0
        layers = list(_layers(self._sampler))
        self._is_distributed = shard and _is_stock_distributed(self._sampler)
        self._last_named = 0
        self.is_private = not self._is_distributed and (
            not shard or any(map(_knows_its_rank, layers))
        )
        """Whether each rank has a sequence of its own, and takes all of it."""
        self._has_memory = any(
            type(each) not in _STATELESS or getattr(each, "generator", None) for each in layers
        )

    def share(self) -> Share:
        rank, ranks = (0, 1) if self.is_private else peers.place()
        if self._is_distributed:
            rank, ranks = self._sampler.rank, self._sampler.num_replicas
        return Share(rank, ranks, self._size, self._even, self._drop_last)

    def __len__(self) -> int:
        return self.share().steps(len(self._for_all_ranks()))

    def items(self, seed: int, epoch: int) -> Iterator[Any]:
        if self._shuffle:
            # RandomState's numbers are frozen, so an upgrade in mid-epoch changes nothing.
            shuffler = np.random.RandomState(randomness.derive_seed(seed, epoch) % 2**32)
            order = shuffler.permutation(len(self._sampler))
            blocks = (order[at : at + _BLOCK].tolist() for at in range(0, len(order), _BLOCK))
            return zip(itertools.chain.from_iterable(blocks), itertools.repeat(0))
        if type(self._sampler) is data.SequentialSampler:
            return zip(self._sampler, itertools.repeat(0))
        # A script that calls set_epoch() itself has its way.
        found = (
            getattr(layer, "epoch", None)
            for layer in _layers(self._sampler)
            if hasattr(layer, "set_epoch")
        )
        by_script = (each for each in found if isinstance(each, int) and each > self._last_named)
        self._last_named = max(by_script, default=epoch)
        # A sampler that shuffles a list of its own in place can only be led back to where it was.
        for earlier in range(self._passes, epoch) if self._has_memory else ():
            for _ in self._pass(seed, earlier, earlier):
                pass
        self._passes = epoch + 1
        return self._numbered(self._pass(seed, epoch, self._last_named))

    def _pass(self, seed: int, epoch: int, named: int) -> Iterator[Any]:
        def blocks() -> Iterator[list[Any]]:
            for layer in _layers(self._sampler):
                if hasattr(layer, "set_epoch"):
                    layer.set_epoch(named)
            items = iter(self._for_all_ranks())
            if self.is_batched:  # Copied at once, since a sampler may reuse its list.
                items = (b.tolist() if hasattr(b, "tolist") else list(b) for b in items)
            while block := list(itertools.islice(items, 8 if self.is_batched else _BLOCK)):
                yield block

        own_seed = randomness.derive_seed(seed, epoch, "sampler")
        return itertools.chain.from_iterable(randomness.isolated(blocks(), own_seed))

    def _numbered(self, items: Iterable[Any]) -> Iterator[Any]:
        counts: Counter[int] = Counter()

        def draw(index: Any) -> Draw:
            counts[key := key_of(index)] += 1
            return index, counts[key] - 1

        return (list(map(draw, item)) if self.is_batched else draw(item) for item in items)

    def _for_all_ranks(self) -> Any:
        """Dealing this out gives each rank just what its DistributedSampler would."""
        if not self._is_distributed:
            return self._sampler
        whole = copy.copy(self._sampler)
        whole.rank, whole.num_replicas = 0, 1
        whole.num_samples = whole.total_size = (
            whole.total_size if self._even else len(whole.dataset)
        )
        return whole


def key_of(index: Any) -> int:
    try:
        return operator.index(index) % 2**63
    except TypeError:
        return int(digest(index)[:15], 16)


def _is_stock_distributed(sampler: Any) -> bool:
    return isinstance(sampler, data.DistributedSampler) and (
        type(sampler).__iter__ is data.DistributedSampler.__iter__
    )


def _knows_its_rank(sampler: Any) -> bool:
    def has(name: str) -> bool:
        return hasattr(sampler, name) or hasattr(sampler, f"_{name}")

    return has("rank") and (has("num_replicas") or has("world_size"))


def _layers(sampler: Any, depth: int = 4) -> Iterator[Any]:
    """A sampler, and those that it wraps."""
    yield sampler
    for name, inner in getattr(sampler, "__dict__", {}).items() if depth else ():
        if isinstance(inner, data.Sampler) or (name.endswith("sampler") and inner is not None):
            yield from _layers(inner, depth - 1)
