"""Where a loop begins: after a break, after a peek at one batch, and after a restore."""

import itertools
import json
import random
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils import data

from support.datasets import Augmented, ByTokens, Numbers, Stream, indices, on_all, plain
from support.ranks import on_ranks
from thinwire import Checkpoints, DataLoader, ThinwireWarning

STORED = Path(__file__).with_name("format-1")


@pytest.mark.parametrize("dataset", [Numbers(20), Stream(Numbers(20))], ids=["indexed", "stream"])
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (1, False), (1, True)])
def test_every_loop_starts_from_the_first_sample(dataset, workers, persistent):
    loader = DataLoader(dataset, 2, num_workers=workers, persistent_workers=persistent)
    for taken in (1, 3, 3, 10, 2):
        assert indices(itertools.islice(loader, taken)) == list(range(2 * taken))
    assert next(iter(loader)).tolist() == [0, 1]
    assert indices(loader) == list(range(20))


def test_a_loop_that_is_left_counts_as_an_epoch():
    loader, whole = (DataLoader(Numbers(20), 3, shuffle=True, seed=0) for _ in range(2))
    for epoch, taken in enumerate([2, 7, 1, 1, 4]):
        assert indices(itertools.islice(loader, taken)) == indices(whole)[: 3 * taken]
        assert taken == 1 or loader.epoch == epoch + 1


def with_generator():
    return data.RandomSampler(range(30), generator=torch.Generator().manual_seed(3))


@pytest.mark.parametrize("sampler", [lambda: None, with_generator], ids=["shuffle", "generator"])
def test_peeks_differ_from_each_other_and_leave_a_loop_alone(sampler):
    loader, undisturbed = (
        DataLoader(Numbers(30), 5, sampler() is None, sampler(), seed=0) for _ in range(2)
    )
    for _ in range(2):
        pairs = [(batch.tolist(), tuple(next(iter(loader)).tolist())) for batch in loader]
        assert [batch for batch, _ in pairs] == plain(undisturbed)
        assert len({peeked_at for _, peeked_at in pairs}) == 6


def test_an_iterator_that_is_kept_is_no_peek_however_often_the_code_has_run():
    loader = DataLoader(Numbers(3))
    batches, seen = iter(()), []
    for _ in range(90):
        try:
            seen.append(next(batches))
        except StopIteration:
            batches = iter(loader)
            seen.append(next(batches))
        assert indices([next(kept := iter(DataLoader(Numbers(2)))), *kept]) == [0, 1]
    assert indices(seen) == [0, 1, 2] * 30


def test_a_sampler_that_is_an_iterator_loses_nothing_between_loops():
    loader = DataLoader(Numbers(1000), 2, sampler=iter(range(1000)))
    taken = [next(iter(loader)), *itertools.islice(loader, 3), *loader]
    assert indices(taken) == list(range(1000))


class Counted(data.Sampler):
    """It keeps a generator of each kind, and counts its own epochs."""

    passes = 0

    def __init__(self):
        self.python, self.numpy, self.round = random.Random(1), np.random.default_rng(1), 0
        self.groups = {"old": np.random.RandomState(1), "order": [0]}
        self.order = np.arange(30)

    def __iter__(self):
        Counted.passes += 1
        self.round += 1
        self.numpy.shuffle(self.order)
        shift = self.python.randrange(30) + self.round + self.groups["old"].randint(30)
        yield from ((index + shift) % 30 for index in self.order.tolist())


class Hidden:
    """What it keeps cannot be saved."""

    def __init__(self):
        self.shifts = itertools.count()

    def __iter__(self):
        return iter(np.roll(np.arange(30), next(self.shifts)).tolist())


SAMPLINGS = {
    "shuffle": lambda: {"batch_size": 4, "shuffle": True},
    "weighted": lambda: {"batch_size": 4, "sampler": data.WeightedRandomSampler([1] * 30, 30)},
    "own generator": lambda: {"batch_size": 4, "sampler": with_generator()},
    "by tokens": lambda: {"batch_sampler": ByTokens(30)},
    "counted": lambda: {"batch_size": 4, "sampler": Counted()},
    "hidden": lambda: {"batch_size": 4, "sampler": Hidden()},
    "endless": lambda: {"batch_size": 4, "sampler": itertools.cycle(range(30))},
}


def record(loader, count):
    """The batches with their epochs, and the state after each."""
    batches, states = [], []
    epochs = itertools.count(loader.epoch)
    while True:
        epoch = next(epochs)
        for batch in loader:
            batches.append((epoch, plain([batch])))
            states.append(loader.state_dict())
            if len(batches) == count:
                return batches, states


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_a_restored_loader_goes_on_exactly_from_every_step(sampling):
    batches, states = record(DataLoader(Augmented(30), **SAMPLINGS[sampling]()), 30)
    for done in range(1, 29):
        loader = DataLoader(Augmented(30), num_workers=done == 13, **SAMPLINGS[sampling]())
        state = states[done - 1]
        loader.load_state_dict(state if sampling == "counted" else json.loads(json.dumps(state)))
        assert record(loader, 30 - done)[0] == batches[done:]


def by_next(loader):
    return next(iter(loader))


def by_breaking(loader):
    for batch in loader:  # noqa: B007
        break
    return batch


def by_an_iterator(loader):
    batches = iter(loader)
    return next(batches)


@pytest.mark.parametrize("peek", [by_next, by_breaking, by_an_iterator])
@pytest.mark.parametrize("sampling", ["shuffle", "own generator", "by tokens"])
def test_a_peek_before_or_after_a_restore_changes_nothing(sampling, peek):
    batches, states = record(DataLoader(Augmented(30), **SAMPLINGS[sampling]()), 26)
    for done in range(1, 16):
        loader = DataLoader(Augmented(30), **SAMPLINGS[sampling]())
        peek(loader)
        loader.load_state_dict(states[done - 1])
        peek(loader)
        assert record(loader, 11)[0] == batches[done : done + 11]


def test_a_peek_before_a_save_costs_no_sample_and_training_on_peeks_resumes():
    loader, resumed = (DataLoader(Numbers(30), 3, shuffle=True) for _ in range(2))
    by_next(loader)
    resumed.load_state_dict(loader.state_dict())
    assert by_next(resumed).tolist() == by_next(loader).tolist()
    assert sorted(indices(resumed)) == list(range(30))


def test_a_loop_that_was_left_goes_on_after_a_restore_unless_the_script_always_leaves_there():
    loader, resumed = (DataLoader(Numbers(10)) for _ in range(2))
    for rest in ([3, 4, 5], [0, 1, 2]):
        list(itertools.islice(loader, 3))
        resumed.load_state_dict(loader.state_dict())
        assert indices(itertools.islice(resumed, 3)) == rest
        assert indices(resumed) == list(range(10))


def test_a_restore_inside_a_loop_takes_that_loop_back():
    loader = DataLoader(Numbers(4))
    batches = iter(loader)
    _, state, _ = next(batches), loader.state_dict(), next(batches)
    loader.load_state_dict(state)
    assert indices(batches) == [1, 2, 3]


def test_a_run_saved_at_its_last_batch_still_gets_the_end_of_that_epoch():
    loader, resumed = DataLoader(Numbers(4), 2), DataLoader(Numbers(4), 2)
    resumed.load_state_dict([loader.state_dict() for _ in loader][-1])
    assert [len(list(resumed)) for _ in range(resumed.epoch, 2)] == [0, 2]


def chained(loader, count):
    batches, taken = itertools.chain.from_iterable(itertools.repeat(loader)), []
    for _ in range(count):
        taken.append((next(batches).tolist(), loader.state_dict()))
    return taken


def reopened(loader, count):
    batches, taken = iter(loader), []
    for _ in range(count):
        if (batch := next(batches, None)) is None:
            batches = iter(loader)
            batch = next(batches)
        taken.append((batch.tolist(), loader.state_dict()))
    return taken


@pytest.mark.parametrize("take", [chained, reopened])
def test_a_script_that_counts_steps_and_not_epochs_resumes_from_each(take):
    whole = take(DataLoader(Numbers(9), 3, shuffle=True), 12)
    for done in range(1, 8):
        resumed = DataLoader(Numbers(9), 3, shuffle=True)
        resumed.load_state_dict(whole[done - 1][1])
        assert take(resumed, 4) == whole[done : done + 4]


@pytest.mark.parametrize("sizes", [(6, 6), (6, 8), (6, 12), (12, 6)])
def test_zipped_loaders_resume_from_every_step(sizes):
    def run(states):
        one, other = (DataLoader(Numbers(n), 2, True, seed=at) for at, n in enumerate(sizes))
        for loader, state in zip((one, other), states, strict=False):
            loader.load_state_dict(state)
        return [
            (epoch, plain(pair), [one.state_dict(), other.state_dict()])
            for epoch in range(one.epoch, 3)
            for pair in zip(one, other, strict=False)
        ]

    whole = run([])
    for done, (*_, states) in enumerate(whole, 1):
        assert [step[:2] for step in run(states)] == [step[:2] for step in whole[done:]]


@pytest.mark.parametrize("is_restored_first", [True, False])
def test_a_cycle_repeats_every_sample_after_a_restore(is_restored_first):
    loader = DataLoader(Numbers(6), 2)
    for state in [loader.state_dict() for _ in loader]:
        resumed = DataLoader(Numbers(6), 2)
        if is_restored_first:
            resumed.load_state_dict(state)
        batches = itertools.cycle(resumed)
        if not is_restored_first:
            resumed.load_state_dict(state)
        with pytest.warns(ThinwireWarning, match="epoch 0 starts again"):
            assert indices(itertools.islice(batches, 6)) == list(range(6)) * 2


def test_a_resume_runs_the_sampler_once_at_any_epoch(workdir):
    loader, resumed = (DataLoader(Numbers(30), 10, sampler=Counted()) for _ in range(2))
    record(loader, 3 * 20 + 2)
    with Checkpoints("run", loader=loader) as saved:
        saved.save(1)
    Counted.passes = 0
    with Checkpoints("run", loader=resumed) as saved:
        saved.restore()
    assert (len(list(resumed)), Counted.passes) == (1, 1)
    assert indices(resumed) == indices(loader)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (lambda: DataLoader(Numbers(9), 2), "had 10 samples and now has 9"),
        (lambda: DataLoader(Numbers(10), 2, shuffle=True), "does not repeat the order"),
    ],
)
def test_other_data_starts_the_epoch_again_and_says_so(changed, message):
    first, second = DataLoader(Numbers(10), 2), changed()
    by_an_iterator(first)
    with pytest.warns(ThinwireWarning, match=message):
        seen = second.load_state_dict(first.state_dict()) or indices(second)
    assert sorted(seen) == list(range(len(second.dataset)))


@on_ranks(3)
def test_one_rank_finishes_the_epoch_that_three_began():
    alone = data.DistributedSampler(Numbers(51), num_replicas=1, rank=0)
    loader = DataLoader(Numbers(51), 4, sampler=data.DistributedSampler(Numbers(51)))
    _, before = on_all(itertools.islice(loader, 2))
    resumed = DataLoader(Numbers(51), 5, sampler=alone)
    resumed.load_state_dict(loader.state_dict())
    assert sorted(before + indices(resumed)) == list(range(51))


@on_ranks(3)
def test_three_ranks_finish_the_epoch_that_one_began():
    torch.manual_seed(5)
    one = DataLoader(Numbers(51), 4, sampler=data.RandomSampler(range(51)), shard=False, even=False)
    before = indices(itertools.islice(one, 2))
    torch.manual_seed(dist.get_rank())
    resumed = DataLoader(Numbers(51), 5, sampler=data.RandomSampler(range(51)))
    by_next(resumed)
    resumed.load_state_dict(one.state_dict() | {"private_to": 0})
    by_next(resumed)
    assert sorted(before + on_all(resumed)[1]) == list(range(51))


def resume_stored(rank, ranks):
    made = runpy.run_path(str(STORED / "loaders.py"))
    for name, saves in json.loads((STORED / f"rank-{rank}-of-{ranks}.json").read_text()).items():
        for saved in saves:
            first, second = made["LOADERS"][name](), made["LOADERS"][name]()
            first.load_state_dict(saved["state"])
            second.load_state_dict(json.loads(json.dumps(first.state_dict())))
            loops = made["loops"](first if saved is saves[0] else second)
            assert loops == saved["loops"], name


def test_states_of_format_1_give_the_batches_that_they_always_did():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        resume_stored(0, 1)
    finally:
        dist.destroy_process_group()


@on_ranks(2)
def test_states_of_format_1_do_so_on_two_ranks():
    resume_stored(dist.get_rank(), 2)
