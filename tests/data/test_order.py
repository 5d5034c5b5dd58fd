"""Who gets which sample, in which epoch, and with which random numbers."""

import copy
import itertools
import json
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data

from support.datasets import Augmented, ByTokens, Numbers, indices, plain
from support.ranks import on_ranks
from thinwire import DataLoader, ThinwireWarning, UsageError
from thinwire.basics.peers import gather
from thinwire.data.dealing import Share, deal

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@given(
    st.integers(0, 70),
    st.integers(1, 5),
    st.integers(1, 6),
    st.booleans(),
    st.booleans(),
    st.booleans(),
)
def test_dealing_gives_each_item_once_unless_equal_steps_forbid_it(
    count, ranks, size, even, drop_last, heavy
):
    shares = [Share(rank, ranks, size, even, drop_last) for rank in range(ranks)]
    hands = [list(deal(iter(range(count)), share, heavy=heavy)) for share in shares]
    dealt = sorted(item for own in hands for hand in own for item in hand.items)
    kept = count - count % (ranks * size) if drop_last else count
    assert [len(own) for own in hands] == [share.steps(count) for share in shares]
    assert sorted(set(dealt)) == list(range(kept))
    if not even or (size > 1 and count >= ranks):
        assert len(dealt) == kept
    for own in hands:
        assert all(0 < len(hand.items) <= size for hand in own)
        assert [hand.is_last for hand in own] == [n == len(own) - 1 for n in range(len(own))]
        assert not even or len(own) == len(hands[0])


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 4},
        {"batch_size": 4, "drop_last": True},
        {"batch_size": None},
        {"batch_sampler": [[3, 1], [0], [9, 8, 2]]},
        {"sampler": [5, 5, 2], "batch_size": 2, "collate_fn": tuple},
        {"sampler": data.BatchSampler(range(10), 3, False), "batch_size": None},
        {"batch_size": 3, "num_workers": 2, "prefetch_factor": 1, "persistent_workers": True},
    ],
    ids=" ".join,
)
def test_one_rank_gets_what_torchs_loader_gives(options):
    dataset = data.TensorDataset(torch.arange(20.0).view(10, 2), torch.arange(10))
    ours, theirs = DataLoader(dataset, **options), data.DataLoader(dataset, **options)
    assert isinstance(ours, data.DataLoader)
    assert len(ours) == len(theirs)
    for _ in range(2):
        torch.testing.assert_close(list(ours), list(theirs))


def test_a_finished_loop_starts_the_next_epoch_and_a_break_does_not():
    loader, whole = (DataLoader(Numbers(20), 3, shuffle=True) for _ in range(2))
    epochs = [indices(whole) for _ in range(3)]
    assert epochs[0] != epochs[1]
    assert indices(itertools.islice(loader, 2)) + indices(loader) == epochs[0]
    assert indices(batch for _, batch in zip(range(7), loader, strict=False)) == epochs[1]
    assert loader.epoch == 2
    assert indices(next(iter(loader)) for _ in range(7)) == epochs[2]
    assert indices(DataLoader(Numbers(20), 3, shuffle=True, seed=1)) != epochs[0]
    seeded = DataLoader(Numbers(20), 3, shuffle=True, generator=torch.Generator().manual_seed(1))
    assert indices(seeded) == indices(DataLoader(Numbers(20), 3, shuffle=True, seed=1))


def test_augmentation_depends_on_epoch_and_sample_alone():
    def noise(size, **options):
        loader = DataLoader(Augmented(40), size, **options)
        pairs = [[p for batch in plain(loader) for p in zip(*batch, strict=True)] for _ in range(2)]
        return [dict(epoch) for epoch in pairs]

    first, second = noise(10)
    assert (
        len({value for epoch in (first, second) for row in epoch.values() for value in row}) == 240
    )
    for size, workers in [(1, 0), (16, 1), (10, 3)]:
        assert noise(size, shuffle=True, num_workers=workers) == [first, second]
    ((_, repeated),) = plain(DataLoader(Augmented(9), 2, sampler=[4, 4]))
    assert repeated[0] == first[4] != repeated[1]


def test_a_generator_that_is_seldom_used_is_seeded_all_the_same():
    class Seldom(Numbers):
        def __getitem__(self, index):
            return {25: random.random, 38: np.random.rand}.get(index, float)()

    assert indices(DataLoader(Seldom(50), 10)) == indices(DataLoader(Seldom(50), 1))


def test_loading_leaves_the_scripts_random_numbers_alone():
    def draws(action):
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(0)
        action()
        return torch.rand(()), np.random.rand(), random.random()

    assert draws(lambda: list(DataLoader(Augmented(30), batch_sampler=ByTokens(30)))) == draws(list)


SAMPLINGS = {
    "shuffle": lambda: {"batch_size": 4, "shuffle": True},
    "weighted": lambda: {"batch_size": 4, "sampler": data.WeightedRandomSampler([1] * 30, 30)},
    "own generator": lambda: {
        "batch_size": 4,
        "sampler": data.RandomSampler(range(30), generator=torch.Generator().manual_seed(3)),
    },
    "by tokens": lambda: {"batch_sampler": ByTokens(30)},
    "endless": lambda: {"batch_size": 4, "sampler": itertools.cycle(range(30))},
}


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_a_restored_loader_goes_on_exactly_from_every_step(sampling):
    def record(loader, count):
        batches, states = [], []
        while True:
            for batch in loader:
                batches += plain([batch])
                states.append(json.dumps(loader.state_dict()))
                if len(batches) == count:
                    return batches, states

    batches, states = record(DataLoader(Augmented(30), **SAMPLINGS[sampling]()), 30)
    for done in range(1, 29):
        loader = DataLoader(Augmented(30), num_workers=done == 13, **SAMPLINGS[sampling]())
        loader.load_state_dict(json.loads(states[done - 1]))
        assert record(loader, 30 - done)[0] == batches[done:]


def test_a_run_saved_at_its_last_batch_still_gets_the_end_of_that_epoch():
    loader, resumed = DataLoader(Numbers(4), 2), DataLoader(Numbers(4), 2)
    resumed.load_state_dict([loader.state_dict() for _ in loader][-1])
    assert [len(list(resumed)) for _ in range(resumed.epoch, 2)] == [0, 2]


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (lambda: DataLoader(Numbers(9), 2), "had 10 samples and now has 9"),
        (lambda: DataLoader(Numbers(10), 2, shuffle=True), "does not repeat the order"),
    ],
)
def test_other_data_starts_the_epoch_again_and_says_so(changed, message):
    first, second = DataLoader(Numbers(10), 2), changed()
    next(iter(first))
    with pytest.warns(ThinwireWarning, match=message):
        seen = second.load_state_dict(first.state_dict()) or indices(second)
    assert sorted(seen) == list(range(len(second.dataset)))


def test_wrong_calls():
    for options in ({"max_bad": -1}, {"max_bad": 0.1}, {"timeout": 1}, {"batch_size": 0}):
        with pytest.raises(UsageError, match=next(iter(options))):
            DataLoader(Numbers(3), **options)
    loader = DataLoader(Numbers(3))
    for state, message in [
        ({}, "not the result"),
        ({"format": 2}, "upgrade"),
        ({"format": 1}, "lacks"),
    ]:
        with pytest.raises(UsageError, match=message):
            loader.load_state_dict(state)


def test_a_loader_in_use_can_be_copied():
    loader = DataLoader(Numbers(6), 2, num_workers=1)
    next(iter(loader))
    assert indices(copy.deepcopy(loader)) == indices(loader) == [2, 3, 4, 5]


def on_all(batches):
    shares = gather(plain(batches))
    return [len(share) for share in shares], sorted(i for s in shares for b in s for i in b)


@on_ranks(3)
def test_ranks_take_equal_steps_and_evaluation_counts_each_sample_once():
    assert on_all(DataLoader(Numbers(25), 4, shuffle=True)) == ([3, 3, 3], list(range(25)))
    assert on_all(DataLoader(Numbers(25), 4, even=False)) == ([3, 2, 2], list(range(25)))
    assert on_all(DataLoader(Numbers(2), 4)) == ([1, 1, 1], [0, 0, 1])
    assert on_all(DataLoader(Numbers(2), 4, even=False)) == ([1, 1, 0], [0, 1])
    steps, seen = on_all(DataLoader(Numbers(40), batch_sampler=ByTokens(40)))
    assert (len(set(steps)), set(seen)) == (1, set(range(40)))
    assert on_all(DataLoader(Numbers(40), batch_sampler=ByTokens(40), even=False))[1] == list(
        range(40)
    )


@on_ranks(3)
def test_a_sampler_that_shards_is_not_sharded_again():
    sampler = data.DistributedSampler(Numbers(25))
    batches = data.BatchSampler(sampler, 4, False)
    for loader in (
        DataLoader(Numbers(25), 4, sampler=sampler),
        DataLoader(Numbers(25), batch_sampler=batches),
    ):
        sampler.set_epoch(0)
        for epoch in range(2):
            ours = plain(loader)
            assert (ours, sampler.epoch, len(loader)) == (list(batches), epoch, 3)
    assert on_all(DataLoader(Numbers(25), 4, sampler=sampler, even=False))[1] == list(range(25))

    class Uneven(list):
        rank, world_size = dist.get_rank(), 3

    own = Uneven(range(10 * Uneven.rank, 11 * Uneven.rank + 2))
    assert on_all(DataLoader(Numbers(30), sampler=own)) == ([2] * 3, [0, 1, 10, 11, 20, 21])
    if dist.get_rank() == 1:
        assert indices(DataLoader(Numbers(5), 2, shard=False, even=False)) == list(range(5))


@on_ranks(2)
def test_ranks_that_disagree_on_the_data_are_told():
    rank = dist.get_rank()
    for message, dataset, seed in [
        ("has 11 samples on rank 1", Numbers(10 + rank), 0),
        ("another Subset", data.Subset(Numbers(20), range(rank, 20, 2)), 0),
        ("orders", Numbers(10), rank),
    ]:
        loader = DataLoader(dataset, 2, shuffle=True, seed=seed)
        if rank == 0:
            list(loader)
        dist.barrier()
        if rank == 1:
            with pytest.raises(UsageError, match=message):
                list(loader)


@on_ranks(3)
def test_one_rank_finishes_the_epoch_that_three_began():
    alone = data.DistributedSampler(Numbers(51), num_replicas=1, rank=0)
    loader = DataLoader(Numbers(51), 4, sampler=data.DistributedSampler(Numbers(51)))
    _, before = on_all(itertools.islice(loader, 2))
    resumed = DataLoader(Numbers(51), 5, sampler=alone)
    resumed.load_state_dict(loader.state_dict())
    assert sorted(before + indices(resumed)) == list(range(51))


def test_habits_from_torchs_loader_work_or_get_a_message(capsys):
    sampler = data.DistributedSampler(dataset := Numbers(9), num_replicas=1, rank=0)
    for epoch in (3, 4, 7):
        sampler.set_epoch(epoch)
        assert list(sampler) == indices(DataLoader(dataset, sampler=sampler))
        loader = DataLoader(dataset, shuffle=True)
    assert capsys.readouterr().err.count("pass seed=epoch") == 1
    with pytest.raises(UsageError, match="build two loaders"):
        [list(loader) for _ in loader]


@on_ranks(2)
def test_a_batch_that_one_rank_looks_at():
    rank = dist.get_rank()
    spared, spoiled = [DataLoader(Numbers(16), 2) for _ in range(2)]
    if rank == 0:
        assert next(iter(copy.copy(spared))).tolist() == next(iter(spoiled)).tolist()
        list(spoiled)
    assert on_all(spared) == ([4, 4], list(range(16)))
    if rank == 1:
        with pytest.raises(UsageError, match="at the start of epoch 0, but rank 0 at item 4"):
            list(spoiled)
