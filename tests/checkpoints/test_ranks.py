"""Other numbers of ranks, machines without a shared disk, full disks and signals."""

import errno
import itertools
import os
import shutil
import signal
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

from support.commands import run, script, small_disk_or_skip
from support.forked import Job
from support.models import assert_ranks_agree, flat
from support.ranks import on_ranks
from support.training import SAMPLES, Training
from thinwire import Checkpoints, ThinwireError, ThinwireWarning, UsageError
from thinwire.worker.checkpoints import vote
from thinwire.worker.checkpoints.restoring.contents import Contents

pytestmark = pytest.mark.usefixtures("workdir")

PRIVATE = "machine-{rank}"


def owed(training):
    return {key: value.clone() for key, value in training.wire.state_dict()["tensors"].items()}


def first_part(rank, folder, spec):
    training = Training(rank, folder, spec, every=3).train(3)
    return training.seen, owed(training)


def rest_of_the_epoch(rank, folder, spec):
    training = Training(rank, folder, spec, workers=1).restore()
    residuals = owed(training)
    return training.step, [i for indices, _ in training.loader for i in indices.tolist()], residuals


@pytest.mark.parametrize(
    ("then", "now", "folder", "spec"),
    [(3, 2, "run", "dgc:density=0.01"), (2, 3, PRIVATE, "powersgd:rank=1"), (2, 1, "run", "sign")],
)
def test_other_ranks_owe_the_same_and_see_the_rest_of_the_epoch_once(then, now, folder, spec):
    seen, before = zip(*Job(then, first_part, folder, spec).results, strict=True)
    steps, rest, after = zip(*Job(now, rest_of_the_epoch, folder, spec).results, strict=True)
    assert set(steps) == {3}
    assert sorted(index for share in (*seen, *rest) for index in share) == list(range(SAMPLES))
    assert any(tensor.any() for key, tensor in before[0].items() if key.startswith("residual"))
    for key in before[0]:
        means = [torch.stack([each[key] for each in side]).mean(0) for side in (before, after)]
        torch.testing.assert_close(*means, rtol=1e-5, atol=1e-7)


def weights_when_saved(rank, spec):
    training = Training(rank, "run", spec, every=5).train(5)
    own = flat(training.net.parameters())
    with training.wire.synced():
        return own, flat(training.net.parameters())


def weights_when_restored(rank, spec):
    training = Training(rank, "run", spec).restore()
    own = flat(training.net.parameters())
    with training.wire.synced():
        shared = flat(training.net.parameters())
    with training.train(12).wire.synced():
        return own, shared, flat(training.net.parameters())


@pytest.mark.parametrize("spec", ["thin", "diloco:interval=4,overlap=2"])
def test_ranks_that_train_apart_save_the_shared_weights_and_go_on_from_their_mean(spec):
    owns, (shared, *_) = zip(*Job(3, weights_when_saved, spec).results, strict=True)
    stored = safetensors.torch.load_file("run/step-00000005/shared.safetensors")
    assert torch.equal(stored["model/0.weight"].flatten(), shared[: 3 * 48])
    first, second = Job(2, weights_when_restored, spec).results
    assert all(map(torch.equal, first, second))
    torch.testing.assert_close(first[0], torch.stack(owns).mean(0))
    assert torch.equal(first[1], shared)


def changed(workdir, action):
    """Rank 0 acts while the others wait."""
    os.chdir(workdir)
    dist.barrier()
    if dist.get_rank() == 0:
        action()
    dist.barrier()


@on_ranks(3)
def test_what_all_ranks_hold_alike_is_stored_once(workdir):
    os.chdir(workdir)
    with Training(dist.get_rank(), "run", "dense", every=2).train(2).saved:
        sizes = {path.name: path.stat().st_size for path in Path("run/step-00000002").iterdir()}
    assert sizes["shared.safetensors"] > 30_000 > sizes["rank-2.safetensors"]


@on_ranks(3)
def test_machines_resume_from_the_newest_step_that_all_hold(workdir):
    os.chdir(workdir)
    rank = dist.get_rank()
    whole = Training(rank, PRIVATE, every=2).train(6).bits()
    changed(workdir, lambda: shutil.rmtree("machine-1/step-00000006"))
    with pytest.warns(ThinwireWarning, match="step 6: no machine has the part that rank 1 saved"):
        training = Training(rank, PRIVATE, every=2).restore()
    assert (training.step, training.train(6).bits()) == (4, whole)

    # As after a kill when only one machine has heard that all have written their parts.
    changed(workdir, lambda: [shutil.move(p, f"{p}.partial") for p in Path().glob("*[12]/*6")])
    assert Training(rank, PRIVATE).restore().bits() == whole
    assert Path(f"machine-{rank}/step-00000006").is_dir()


@on_ranks(3)
def test_machines_may_come_back_in_another_order(workdir):
    os.chdir(workdir)
    rank = dist.get_rank()
    whole = Training(rank, PRIVATE, every=4).train(6).bits()
    assert Training(rank, f"machine-{(rank + 1) % 3}").restore().train(6).bits() == whole


@on_ranks(3)
def test_a_machine_that_has_lost_its_disk(workdir):
    os.chdir(workdir)
    rank = dist.get_rank()
    weights = Training(rank, PRIVATE, every=2).train(4).bits()[0]
    changed(workdir, lambda: shutil.rmtree("machine-2"))
    with pytest.raises(ThinwireError, match="copy another machine's folder in its place"):
        Training(rank, PRIVATE).restore()
    changed(workdir, lambda: shutil.copytree("machine-0", "machine-2", dirs_exist_ok=True))
    with pytest.warns(ThinwireWarning, match="that rank 2 saved, so its unsent gradients"):
        training = Training(rank, PRIVATE).restore()
    assert (training.step, training.bits()[0]) == (4, weights)


@on_ranks(3)
def test_a_whole_partial_step_may_be_renamed_while_ranks_still_use_it(workdir):
    os.chdir(workdir)
    model, state = torch.nn.Linear(1, 1), Contents.state

    def slowly(contents, name):
        time.sleep(0.02 * dist.get_rank())
        return state(contents, name)

    with Checkpoints("run", model=model) as saved:
        saved.save(1)
    changed(workdir, lambda: shutil.move("run/step-00000001", "run/step-00000001.partial"))
    with Checkpoints("run", model=model) as saved, mock.patch.object(Contents, "state", slowly):
        assert saved.restore() == 1


def save_at(rank, folder, step):
    Training(rank, folder).restore().train(step).saved.save(step)


def test_a_job_goes_on_without_a_machine_that_is_gone():
    assert Job(1, save_at, PRIVATE, 1).results  # Whole on one machine, but older.
    assert Job(3, save_at, PRIVATE, 3).results
    job = Job(2, rest_of_the_epoch, PRIVATE, "int4")
    assert [step for step, *_ in job.results] == [3, 3]
    assert "no machine has the part of step 3 that rank 2 saved" in job.output


@on_ranks(2)
def test_ranks_that_disagree_all_get_an_error(workdir):
    os.chdir(workdir)
    rank, model = dist.get_rank(), torch.nn.Linear(1, 1)
    with pytest.raises(UsageError, match="ranks disagree on every"):
        Checkpoints("run", every=1 + rank, model=model)
    with Checkpoints("run", model=model) as saved:
        with pytest.raises(UsageError, match=r"different steps: \[0, 1\]"):
            saved.save(rank)
        saved.step(rank)
        with pytest.raises(UsageError, match="at step 0 while another is at step 1"):
            saved.step(rank + 1)


@on_ranks(2)
def test_quick_steps_share_a_vote_and_slow_ones_each_have_their_own():
    now, rank = [0.0], dist.get_rank()
    with (
        mock.patch.object(vote, "time", mock.Mock(monotonic=lambda: now[0])),
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce,
    ):
        votes, steps = vote.StopVote(), itertools.count()

        def train(count, seconds, news=0):
            all_reduce.reset_mock()
            heard = []
            for step in itertools.islice(steps, count):
                now[0] += seconds * (1 + rank)
                heard += votes.highest(step, news * rank)
            return all_reduce.call_count, heard

        train(200, 0.001)
        assert train(80, 0.001) == (10, [0] * 80)
        _, heard = train(16, 0.001, news=7)
        assert 7 in heard
        assert_ranks_agree(torch.tensor(heard, dtype=torch.int32))
        train(24, 2.0)
        assert train(3, 2.0, news=7) == (3, [7, 7, 7])


def test_a_full_disk_harms_no_earlier_checkpoint():
    Path("disk").mkdir()
    mount = small_disk_or_skip("disk", "1500k")
    source = """
        import os, pytest, torch, thinwire
        model = torch.nn.Linear(500, 500)
        saved = thinwire.Checkpoints("disk", every=1, keep=1, model=model)
        saved.step(1)
        with pytest.warns(thinwire.ThinwireWarning, match="step 2 in disk: No space.*goes on"):
            saved.step(2)
        for action in (lambda: saved.save(3), lambda: saved.export("disk/weights")):
            with pytest.raises(thinwire.ThinwireError, match="No space left"):
                action()
        assert sorted(os.listdir("disk")) == [".lock", "step-00000001"]
        assert saved.restore() == 1
        with pytest.warns(thinwire.ThinwireWarning):
            saved.step(2)
        with pytest.raises(thinwire.ThinwireError, match="in disk: No space.*3 failed saves"):
            saved.step(3)
        """
    run(*mount, sys.executable, script(source))


def fail_on_a_full_disk(rank):
    """Only rank 1's is."""
    model, full = torch.nn.Linear(1, 1), OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def failing(owner, name):
        return mock.patch.object(owner, name, side_effect=full) if rank else nullcontext()

    with failing(Path, "touch"), pytest.raises(ThinwireError, match="in run: No space"):
        Checkpoints("run", model=model)
    saved = Checkpoints("run", model=model)
    saved.save(1)
    with failing(os, "fsync"):
        with pytest.raises(ThinwireError, match="step 2 in run: No space"):
            saved.save(2)
        saved.step(3)
        with pytest.raises(ThinwireError, match="step 3 in run: No") if rank else nullcontext():
            saved.close()
    with Checkpoints("run", model=model) as saved:
        return saved.restore()


def test_a_disk_that_is_full_for_one_rank_holds_up_none():
    assert Job(2, fail_on_a_full_disk).results == [1, 1]


def vote_late(rank):
    votes = vote.StopVote()
    time.sleep(2.5 * rank)
    votes.highest(1)
    vote._let_finish()
    return votes._uncounted[0][0].is_completed()


def test_the_last_vote_waits_for_a_rank_that_is_late():
    assert Job(2, vote_late).results == [True, True]


def signalled(rank, folder, number=None):
    def before_step(step):
        if number and step == 5 and rank == 1:
            os.kill(os.getpid(), number)

    training = Training(rank, folder, workers=1)
    return training.restore().step, training.train(12, before_step).bits()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_one_rank_makes_all_save_at_one_step_and_exit(number):
    whole = Job(3, signalled, "whole").results
    assert Job(3, signalled, "run", number, grace=20).statuses == [128 + number] * 3
    steps, bits = zip(*Job(3, signalled, "run").results, strict=True)
    assert set(steps) in ({5}, {6})
    assert list(bits) == [each for _, each in whole]


def after_the_last_step(_):
    with Checkpoints("run", model=torch.nn.Linear(1, 1)):
        os.kill(os.getpid(), signal.SIGTERM)


def test_a_signal_that_no_step_follows_is_not_swallowed():
    assert Job(1, after_the_last_step).statuses == [-signal.SIGTERM]


def signalled_with_torchs_workers(_, number):
    os.setpgid(0, 0)
    saved = Checkpoints("run", model=torch.nn.Linear(1, 1))
    next(batches := iter(torch.utils.data.DataLoader(range(99), num_workers=1)))
    os.killpg(0, number)
    time.sleep(0.5)
    saved.step(1)
    return batches


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_every_process_with_one_of_torchs_loaders_alive(number):
    assert Job(1, signalled_with_torchs_workers, number).statuses == [128 + number]
    assert Path("run/step-00000001").is_dir()
