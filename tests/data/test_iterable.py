import itertools
import os
import random

import pytest
import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

from support.datasets import Augmented, Numbers, Stream, indices, plain
from support.ranks import on_ranks
from thinwire import DataLoader, ThinwireError, ThinwireWarning
from thinwire.comm.control import gather

pytestmark = pytest.mark.usefixtures("workdir")

FORKED = {"num_workers": 2, "multiprocessing_context": "fork"}


def test_a_stream_is_read_once_and_alike_by_any_number_of_workers():
    loaders = [DataLoader(Stream(Augmented(21)), 4, num_workers=n, seed=0) for n in (0, 2)]
    epochs = [[plain(loader), plain(loader)] for loader in loaders]
    assert epochs[0] == epochs[1]
    assert epochs[0][0] != epochs[0][1]
    assert indices(loaders[1]) == list(range(21))


@pytest.mark.parametrize(("splits", "then", "now"), [(False, 0, 2), (False, 2, 0), (True, 2, 2)])
def test_a_stream_resumes_exactly(splits, then, now):
    loader = DataLoader(Stream(Augmented(37), splits), 4, num_workers=then)
    batches, states = zip(*((batch, loader.state_dict()) for batch in loader), strict=True)
    assert sorted(indices(batches)) == list(range(37))
    for done in (1, 4, len(batches) - 1):
        resumed = DataLoader(Stream(Augmented(37), splits), 4, num_workers=now)
        resumed.load_state_dict(states[done - 1])
        assert plain(resumed) == plain(batches[done:])


def test_a_stream_that_splits_itself_starts_again_under_other_workers():
    loader, resumed = (DataLoader(Stream(Numbers(30), True), 4, num_workers=n) for n in (2, 0))
    next(batches := iter(loader))
    batches.close()
    resumed.load_state_dict(loader.state_dict())
    with pytest.warns(ThinwireWarning, match="epoch 0 starts again"):
        assert indices(resumed) == list(range(30))


def test_an_endless_stream_loses_nothing_between_loops():
    class Endless(IterableDataset):
        numbers = itertools.count()

        def __iter__(self):
            return self.numbers

    loader = DataLoader(Endless(), 3)
    assert indices(next(iter(loader)) for _ in range(10)) == list(range(30))
    assert indices(b for _ in range(3) for b in itertools.islice(loader, 2)) == list(range(30, 48))


@on_ranks(3)
def test_ranks_share_a_stream_whether_or_not_it_splits_itself(workdir):
    def on_all(dataset, **options):
        shares = gather(plain(DataLoader(dataset, 2, **options)))
        return [len(share) for share in shares], sorted(i for s in shares for b in s for i in b)

    os.chdir(workdir)
    assert on_all(Stream(Numbers(25))) == ([5] * 3, list(range(25)))
    assert on_all(Stream(Numbers(25)), even=False) == ([5, 4, 4], list(range(25)))
    assert on_all(Stream(Numbers(25), True), **FORKED) == ([5] * 3, list(range(25)))
    own = [range(0, 4), range(4, 11), range(11, 20)][dist.get_rank()]
    assert on_all(Stream(own), even=False) == ([2, 4, 5], list(range(20)))
    steps, seen = on_all(Stream(own))
    assert (steps, set(seen)) == ([5] * 3, set(range(20)))


class Recordings(Stream):
    """One for each worker. Each begins with silence."""

    def __iter__(self):
        yield from [-1] * self.items
        number = get_worker_info().id
        yield from range(10 * number, 10 * number + 10)


def test_workers_streams_that_begin_alike_are_all_read():
    def told(_):
        get_worker_info().dataset.splits = get_worker_info().id

    loader = DataLoader(Recordings(30), 4, worker_init_fn=told, **FORKED)
    batches, states = zip(*((batch, loader.state_dict()) for batch in loader), strict=True)
    assert sorted(indices(batches)) == [-1] * 60 + list(range(20))
    loader.load_state_dict(states[4])
    assert plain(loader) == plain(batches[5:])
    with pytest.raises(ThinwireError, match="has since asked get_worker_info"):
        list(DataLoader(Recordings(30), 4, **FORKED))


def test_a_killed_worker_finds_its_place_again():
    loader = DataLoader(Stream(Augmented(40, {22: "kill once"})), 4, num_workers=1, seed=0)
    assert plain(loader) == plain(DataLoader(Stream(Augmented(40)), 4, seed=0))


@pytest.mark.parametrize("fault", ["raise", "segfault"])
def test_a_generator_cannot_go_on_past_a_bad_sample_and_never_ends_silently(fault):
    class Wrapped(Stream):
        def __iter__(self):
            return itertools.chain(super().__iter__())

    for kind in (Stream, Wrapped):
        with pytest.raises(ThinwireError, match=r"(?s)sample 13: .*cannot go on past that"):
            list(DataLoader(kind(Numbers(40, {13: fault})), 4, num_workers=1, max_bad=5))


def test_an_iterator_that_survives_its_errors_has_them_left_out():
    class Mapped(Stream):
        def __iter__(self):
            return map(self.items.__getitem__, range(20))

    dataset = Mapped(Numbers(20, {3: "raise", 19: "raise"}))
    assert indices(DataLoader(dataset, 4, max_bad=2)) == [0, 1, 2, *range(4, 19)]
    with pytest.raises(ThinwireError, match="2 samples cannot be loaded"):
        list(DataLoader(dataset, 4, max_bad=1))


def test_a_stream_that_seeds_itself_keeps_its_own_random_numbers():
    class Split(Stream):
        def __iter__(self):
            random.seed(0)
            return (item for item in range(99) if (random.random() < 0.8) == self.items)

    parts = [indices(DataLoader(Split(side), 4)) for side in (True, False)]
    assert sorted(parts[0] + parts[1]) == list(range(99))


@pytest.mark.parametrize("persistent", [False, True])
def test_a_workers_seed_changes_with_the_epoch(persistent):
    class Seeds(Stream):
        def __iter__(self):
            yield get_worker_info().seed

    loader = DataLoader(Seeds(()), num_workers=2, persistent_workers=persistent)
    assert len({*indices(loader), *indices(loader)}) == 4
