"""On several ranks a loader gives every sample or raises, whoever holds what and whoever comes."""

import itertools
import time

import numpy as np
import torch
import torch.distributed as dist

from support.commands import THINWIRE, run, script
from support.datasets import Numbers, Stream, complaint, indices, on_all, plain
from support.ranks import on_ranks
from thinwire import DataLoader
from thinwire.comm.control import gather


def in_step(loader):
    """As under DDP, where a rank with a step more would hang."""
    for batch in loader:
        dist.barrier()
        yield batch


@on_ranks(3)
def test_ranks_with_shards_of_their_own_give_them_whole_and_in_step():
    rank = dist.get_rank()
    for sizes, steps in [((8, 8, 8), 4), ((3, 14, 7), 7)]:
        shard = torch.arange(24).split(sizes)[rank]
        for options in ({}, {"shuffle": True, "num_workers": 1, "multiprocessing_context": "fork"}):
            loader = DataLoader(shard, 2, **options)
            assert len(loader) == steps
            for _ in range(2):
                taken, seen = on_all(in_step(loader))
                assert (taken, set(seen)) == ([steps] * 3, set(range(24)))
        assert on_all(DataLoader(shard, 2, even=False))[1] == list(range(24))
        assert set(on_all(in_step(DataLoader(shard, 2, shard=False)))[1]) == set(range(24))


@on_ranks(2)
def test_one_dataset_is_divided_though_ranks_load_it_a_little_differently():
    class Noisy(Numbers):
        generator = np.random.default_rng(dist.get_rank())

        def __getitem__(self, index):
            rounded = torch.linspace(1, 2, 50) * (1 + 1e-7 * dist.get_rank())
            return index, self.generator.random(3), rounded

    assert sorted(itertools.chain(*gather(indices(DataLoader(Noisy(30), 4))))) == list(range(30))


@on_ranks(2)
def test_a_rank_that_repeats_batches_resumes_exactly():
    own = [range(3), range(3, 14)][dist.get_rank()]
    for dataset, shuffle in [(own, True), (Stream(own), False)]:
        loader = DataLoader(dataset, 2, shuffle)
        batches, states = zip(*((b, loader.state_dict()) for b in in_step(loader)), strict=True)
        following = plain(loader)
        for done, state in enumerate(states, 1):
            resumed = DataLoader(dataset, 2, shuffle)
            resumed.load_state_dict(state)
            assert plain(in_step(resumed)) == plain(batches[done:])
            assert plain(resumed) == following


@on_ranks(2)
def test_a_rank_with_nothing_to_repeat_raises():
    said = gather(complaint(DataLoader(Stream(range(9 * dist.get_rank())), 2)))
    assert "rank 0 has run out of batches" in said[0]


@on_ranks(2)
def test_streams_that_begin_alike_are_told_apart_or_refused():
    rank = dist.get_rank()
    own = list(range(20 * rank, 20 * rank + 20))
    assert set(on_all(DataLoader(Stream([-1] * 100 + own), 8))[1]) == set(range(-1, 40))
    for ending, even in itertools.product([own, [-1] * rank, [-1] * 32 * rank], [True, False]):
        said = gather(complaint(DataLoader(Stream([-1] * 320 + ending), 8, even=even)))
        assert any("began alike on all ranks" in each for each in said)


@on_ranks(2)
def test_a_loader_on_one_rank_gives_every_sample():
    def build(size, **options):
        return DataLoader(Numbers(size), 4, **options)

    training, testing = build(16, shuffle=True), build(10)
    for rank in range(2):
        if dist.get_rank() == rank:  # The other waits at the training loader, or in its step.
            assert (indices(list(testing)), len(testing)) == (list(range(10)), 3)
        assert on_all(in_step(training)) == ([2, 2], list(range(16)))
    if dist.get_rank() == 1:
        assert indices(DataLoader(Stream(range(9)), 2)) == list(range(9))
        assert indices(DataLoader(range(9), 2, shard=False)) == list(range(9))
        build(5, shuffle=True)
    dist.barrier()
    assert on_all(build(12, shuffle=True)) == ([2, 2], list(range(12)))
    assert on_all(testing) == ([2, 2], list(range(10)))


@on_ranks(2)
def test_a_length_that_one_rank_has_asked_for_is_never_left_wrong():
    shared, alone = DataLoader(Numbers(16), 2), DataLoader(Numbers(16), 2, even=False)
    if dist.get_rank() == 0:
        assert len(shared) == 4
        next(batches := iter(shared))
        batches.close()
        assert "len(loader) was 4" in complaint(zip(range(len(alone)), alone, strict=False))
    dist.barrier()
    assert len(shared) == 4
    assert on_all(shared) == ([4, 4], list(range(16)))


@on_ranks(2)
def test_a_loader_that_all_have_used_raises_when_one_rank_loops_alone():
    loader = DataLoader(Numbers(16), 2)
    list(loader)
    said = gather(dist.get_rank() == 0 and complaint(loader))
    assert "rank 0 has had only its share of epoch 1, and rank 1 did not" in said[0]


@on_ranks(2)
def test_a_batch_that_one_rank_peeks_at_costs_nothing():
    for dataset in (Numbers(16), Stream(Numbers(16))):
        loader = DataLoader(dataset, 2, shuffle=isinstance(dataset, Numbers))
        for rank in (0, 1, 0):
            if dist.get_rank() == rank:
                next(iter(loader))
                next(batches := iter(loader))
                batches.close()
            assert on_all(in_step(loader)) == ([4, 4], list(range(16)))


@on_ranks(2)
def test_a_peek_at_a_batch_of_the_whole_dataset_gives_all_of_it():
    assert next(iter(DataLoader(Numbers(9), 9))).tolist() == list(range(9))


@on_ranks(3)
def test_messages_between_two_ranks_are_not_taken_for_collectives():
    rank, group, loader = dist.get_rank(), dist.new_group(), DataLoader(Numbers(12), 2)
    for _ in range(3 * (rank < 2)):
        (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank, group)
    dist.barrier(group)
    time.sleep(1.5 * (rank == 0))
    assert on_all(loader) == ([2] * 3, list(range(12)))
    if rank == 0:
        assert indices(DataLoader(Numbers(9), 2)) == list(range(9))
    dist.barrier(group)
    dist.destroy_process_group(group)


@on_ranks(2)
def test_a_rank_that_has_begun_a_loop_more_is_noticed():
    loader = DataLoader(Numbers(40), 2, shuffle=True)
    len(loader)
    if dist.get_rank() == 0:
        list(itertools.islice(loader, 3))
        next(batches := iter(loader))
        batches.close()
    dist.barrier()
    assert "rank 0 left epoch 0 after 3" in gather(dist.get_rank() and complaint(loader))[1]


@on_ranks(2)
def test_a_late_rank_is_waited_for_beyond_the_stores_timeout():
    store = dist.group.WORLD.get_group_store()
    usual = store.timeout
    store.set_timeout(usual / 1000)
    try:
        loader = DataLoader(Numbers(8), 2, even=False)
        for late in range(2):
            time.sleep(1.5 * (dist.get_rank() == late))
            assert len(indices(loader)) == 4
    finally:
        store.set_timeout(usual)
    dist.barrier()


def test_a_rank_that_never_builds_a_loader_and_exits(workdir):
    source = """
        import thinwire
        if thinwire.init().rank == 1:
            print(sum(map(len, thinwire.DataLoader(range(50), 4))))
        """
    assert "50" in run(*THINWIRE, "run", "-n", 2, script(source)).stdout
