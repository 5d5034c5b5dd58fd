"""Samples that raise, crash, block or do not fit together."""

import json
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.utils import data

import thinwire
from support.commands import run, script, small_disk_or_skip
from support.datasets import Augmented, Numbers, indices, plain
from support.ranks import on_ranks
from thinwire import DataLoader, ThinwireError
from thinwire.comm.control import gather

pytestmark = pytest.mark.usefixtures("workdir")


def failure(loader):
    with pytest.raises(ThinwireError) as caught:
        list(loader)
    return str(caught.value)


class Files(data.Dataset):
    def __init__(self, count):
        self.root = Path("clips")
        self.root.mkdir(exist_ok=True)
        self.samples = [(f"{index}.txt", 0) for index in range(count)]
        for index in range(count):
            (self.root / f"{index}.txt").write_text(str(index))

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return (
            torch.zeros(2) if index == 6 else int((self.root / self.samples[index][0]).read_text())
        )


@pytest.mark.parametrize("workers", [0, 2])
def test_the_first_bad_sample_stops_the_run_with_its_index_file_and_traceback(workers):
    dataset = Files(5)
    Path("clips/3.txt").write_text("oops")
    text = failure(DataLoader(dataset, 2, num_workers=workers))
    assert text.startswith("cannot load sample 3 (clips/3.txt): ValueError: invalid literal")
    assert "in __getitem__\n" in text
    assert "thinwire/data" not in text


def test_the_file_is_found_through_wrappers_errors_and_local_variables():
    class Computed(Numbers):
        def __getitem__(self, index):
            path = f"clips/{index}.txt"
            return int(Path(path).read_text())

    wrapped = data.ConcatDataset([Numbers(4), data.Subset(Files(5), [0, 3])])
    Path("clips/3.txt").write_text("oops")
    assert "sample 5 (clips/3.txt)" in failure(DataLoader(wrapped, 2))
    assert "sample 3 (clips/3.txt)" in failure(DataLoader(Computed(5), 2))
    assert "sample 8: FileNotFoundError" in failure(DataLoader(Computed(9), sampler=[8]))


@pytest.mark.parametrize("size", [None, 1, 2, 5])
def test_replacements_are_the_same_for_any_number_of_workers(size):
    def epochs(workers):
        dataset = Augmented(20, {4: "raise", 5: "raise", 19: "raise"})
        options = {"num_workers": workers, "max_bad": 3, "seed": 0}
        loader = DataLoader(dataset, size, sampler=range(2, 20), **options)
        return [str(list(loader)) for _ in range(2)]

    assert epochs(0) == epochs(2)
    dataset = Numbers(20, {4: "raise", 5: "raise", 19: "raise"})
    seen = indices(DataLoader(dataset, size or 3, sampler=range(2, 20), max_bad=3))
    assert (len(seen), set(seen)) == (18, set(range(2, 19)) - {4, 5})


def test_evaluation_leaves_a_bad_sample_out():
    loader = DataLoader(Numbers(7, {0: "raise", 1: "raise", 4: "raise"}), 2, max_bad=3, even=False)
    assert plain(loader) == [[2, 3], [5], [6]]


def test_bad_samples_are_listed_once_and_too_many_make_one_error(capsys):
    faults = dict.fromkeys([2, 9], "raise")
    loader = DataLoader(Numbers(20, faults), 4, max_bad=2)
    with thinwire.Checkpoints("run", loader=loader):
        assert len(indices(loader) + indices(loader)) == 40
    listed = list(map(json.loads, Path("run/bad-samples.jsonl").read_text().splitlines()))
    assert [(each["format"], each["index"]) for each in listed] == [(1, 2), (1, 9)]
    assert "raise KeyError" in listed[0]["traceback"]
    assert capsys.readouterr().err.count("a bad sample is replaced") == 2

    resumed = DataLoader(Numbers(20, {15: "raise"}), 4, max_bad=2)
    resumed.load_state_dict(loader.state_dict())
    text = failure(resumed)
    assert text.startswith("3 samples cannot be loaded, and max_bad is 2:")
    assert all(f"sample {index}: KeyError" in text for index in (2, 9, 15))


def test_a_file_that_has_been_repaired_counts_no_more():
    loader, resumed = (DataLoader(Files(5), 2, max_bad=1) for _ in range(2))
    Path("clips/3.txt").write_text("oops")
    list(loader)
    state = loader.state_dict()
    Path("clips/3.txt").write_text("3")
    Path("clips/1.txt").write_text("oops")
    resumed.load_state_dict(state)
    assert indices(resumed) == [0, 0, 2, 3, 4]


def test_a_dataset_that_is_all_bad():
    dataset = Numbers(4, dict.fromkeys(range(4), "raise"))
    assert "a whole batch is bad" in failure(DataLoader(dataset, 2, max_bad=100))


@on_ranks(2)
def test_the_limit_is_on_all_ranks_together(workdir):
    os.chdir(workdir)
    rank = dist.get_rank()

    def in_turn(loader):
        len(loader)  # The ranks meet here.
        if rank == 0:
            next(batches := iter(loader))
            batches.close()
        dist.barrier()
        if rank == 1:
            assert failure(loader).startswith("2 samples cannot be loaded")

    in_turn(loader := DataLoader(Numbers(8, {0: "raise", 1: "raise"}), 2, max_bad=1))
    resumed = DataLoader(Numbers(8, {7: "raise"}), 2, max_bad=1)
    state = gather(loader.state_dict())[0]
    resumed.load_state_dict(state if rank == 0 else state | {"bad": []})
    in_turn(resumed)


def test_the_list_of_bad_samples_is_private_and_holds_no_secret(monkeypatch):
    class Downloads(Numbers):
        def __getitem__(self, index):
            if index == 1:
                raise OSError(f"401 for https://example.invalid/?t={os.environ['HUB_TOKEN']}")
            return index

    monkeypatch.setenv("HUB_TOKEN", "made-up-for-a-test")
    loader = DataLoader(Downloads(4), 2, max_bad=1)
    with thinwire.Checkpoints("run", loader=loader):
        list(loader)
    listed = Path("run/bad-samples.jsonl")
    assert "?t=[redacted]" in listed.read_text()
    assert "made-up" not in listed.read_text()
    assert listed.stat().st_mode & 0o777 == 0o600


def test_a_full_disk_is_named_and_loading_goes_on():
    Path("run").mkdir()
    source = """
        import contextlib, pathlib, thinwire
        class Odd(list):
            def __getitem__(self, index):
                return 1 // (index % 4)
        loader = thinwire.DataLoader(Odd(range(12)), 2, max_bad=3)
        with thinwire.Checkpoints("run", loader=loader), contextlib.suppress(OSError):
            pathlib.Path("run/filler").write_bytes(bytes(1 << 20))
        batches = iter(loader)
        print(len([next(batches) for _ in range(4)]))
        pathlib.Path("run/filler").unlink()
        print(len(list(batches)), pathlib.Path("run/bad-samples.jsonl").read_text().count("epoch"))
        """
    done = run(*small_disk_or_skip("run", "64k"), sys.executable, script(source))
    assert done.stdout.split() == ["4", "2", "1"]
    assert done.stderr.count(f"bad-samples.jsonl in {Path.cwd() / 'run'} (No space left") == 1
    assert done.stderr.count("ZeroDivisionError: integer") >= 3


def test_a_dataset_that_loads_in_bulk_does_so_until_a_batch_fails():
    class Bulk(Numbers):
        def __getitems__(self, batch):
            return [100 * len(batch) + self[index] for index in batch]

    assert plain(DataLoader(Bulk(4, {2: "raise"}), 2, max_bad=1)) == [[200, 201], [103, 103]]

    class Collated(Numbers):
        def __getitems__(self, batch):
            return {"x": [self[index] for index in batch]}

    loader = DataLoader(Collated(4, {2: "raise"}), 2, max_bad=1, collate_fn=dict)
    assert list(loader) == [{"x": [0, 1]}, {"x": [3, 3]}]


DEATHS = {
    "segfault": "twice killed its worker, with signal 11",
    "kill": "twice killed its worker, with signal 9",
    "exit": "twice ended its worker, with status 3",
    "block": "twice blocked its worker for 0.5 s",
}


@pytest.mark.parametrize("fault", DEATHS)
def test_a_deadly_sample_is_isolated_and_nothing_else_is_skipped_or_repeated(fault):
    options = {"num_workers": 2, "timeout": 0.5 * (fault == "block")}
    loader = DataLoader(Augmented(40, {13: fault}), 4, max_bad=1, seed=0, **options)
    raising = DataLoader(Augmented(40, {13: "raise"}), 4, max_bad=1, seed=0)
    ours = [plain(loader), plain(loader)]
    assert Path("met-13").read_text() == "xx"  # It is not tried again in the second epoch.
    assert ours == [plain(raising), plain(raising)]

    text = failure(DataLoader(Numbers(40, {13: fault}), 4, **options))
    assert f"cannot load sample 13: it {DEATHS[fault]}" in text
    assert ("in misbehave" in text) == (fault in ("segfault", "block"))


def test_a_worker_that_is_killed_from_outside_costs_no_sample():
    before = set(psutil.Process().children())
    loader, seen = DataLoader(Numbers(60, {31: "kill once"}), 4, num_workers=2), []
    for batch in loader:
        seen += batch.tolist()
        if len(seen) == 8:
            for worker in set(psutil.Process().children()) - before:
                worker.send_signal(signal.SIGKILL)
    assert seen == list(range(60))
    assert set(psutil.Process().children()) == before


def test_a_crash_outside_any_sample_is_not_blamed_on_one():
    loader = DataLoader(Numbers(8), 2, num_workers=1, max_bad=9, collate_fn=lambda _: os._exit(5))
    assert "ended worker 0, with status 5, outside any sample" in failure(loader)
    loader = DataLoader(Numbers(8), 2, num_workers=1, worker_init_fn=lambda _: 1 / 0)
    assert "worker 0 could not start" in failure(loader)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_that_cannot_be_collated_names_its_samples_and_shapes(workers):
    samples = [{"image": torch.zeros(1 if index == 6 else 3, 8), "label": 0} for index in range(9)]
    text = failure(DataLoader(samples, 5, num_workers=workers))
    assert "sample['image'] is float32 [1, 8] in sample 6\n" in text
    assert "sample['image'] is float32 [3, 8] in sample 5, sample 7, sample 8\n" in text
    assert "float32 [2] in sample 6 (clips/6.txt)" in failure(
        DataLoader(Files(8), 2, num_workers=workers)
    )
    text = failure(DataLoader([None, None], 2, num_workers=workers))
    assert "collate_fn failed on sample 0, sample 1, in each of which sample is None" in text
