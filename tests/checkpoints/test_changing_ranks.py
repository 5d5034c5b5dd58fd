"""Ranks leave a job under a live wire, loader and `Checkpoints`, and the others train on."""

import itertools
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch

from support.forked import Job, go_on_as
from support.models import assert_ranks_agree, flat
from support.training import SAMPLES, Training
from thinwire import Checkpoints, ThinwireWarning
from thinwire.worker.checkpoints import vote

pytestmark = pytest.mark.usefixtures("workdir")

STAYING, CHANGED_AT, END_OF_EPOCH, LAST = [2, 1], 3, 9, 13


def shrinking(rank, folder, spec, workers):
    training = Training(rank, folder, spec, workers, every=3, keep=None)
    seen = []

    def stays(step):
        if step <= END_OF_EPOCH:
            seen[:] = training.seen
        return step != CHANGED_AT or go_on_as(STAYING)

    training.train(LAST, stays=stays)
    if rank not in STAYING:
        return seen, None
    training.saved.close()
    with training.wire.synced():
        assert_ranks_agree(flat(training.net.parameters()))
    return seen, training.bits()


def resumed(rank, folder, spec):
    training = Training(rank, folder.format(rank=STAYING[rank]), spec, keep=None).restore()
    return training.step, training.train(LAST).bits()


@pytest.mark.parametrize(
    ("folder", "spec", "workers"),
    [("run", "int4", 1), ("machine-{rank}", "dgc:density=0.05", 0), ("run", "thin", 0)],
)
def test_a_job_that_loses_rank_0_sees_each_sample_once_and_resumes_exactly(folder, spec, workers):
    seen, bits = zip(*Job(3, shrinking, folder, spec, workers).results, strict=True)
    assert sorted(itertools.chain(*seen)) == list(range(SAMPLES))
    expected = [bits[rank] for rank in STAYING]
    assert Job(2, resumed, folder, spec).results == [(LAST, each) for each in expected]

    for path in Path().glob("*/step-*"):
        if path.name != f"step-{CHANGED_AT:08}":
            shutil.rmtree(path)
    assert Job(2, resumed, folder, spec).results == [(CHANGED_AT, each) for each in expected]


def await_file(name):
    while not Path(name).exists():
        time.sleep(0.02)


def with_a_vote_under_way(rank):
    """Rank 0 never casts the vote that carries rank 1's signal, and keeps its lock to the end."""
    saved = Checkpoints("run", model=torch.nn.Linear(1, 1))
    saved.step(1)
    if rank == 1:
        os.kill(os.getpid(), signal.SIGUSR1)
    if rank:
        saved.step(2)
    unfinished = vote._under_way[-1]
    if not go_on_as(STAYING):
        return await_file("run/step-00000004")
    assert not unfinished.is_completed()
    saved.step(3)
    with pytest.raises(SystemExit) as stop:
        saved.step(4)
    return stop.value.code


def test_a_request_to_stop_outlasts_a_vote_that_was_never_complete():
    assert Job(3, with_a_vote_under_way).results == [None, *[128 + signal.SIGUSR1] * 2]


def scoring(rank, staying):
    """The best score comes before the change, at a step that is not saved."""
    model = torch.nn.Linear(1, 1, bias=False)
    with Checkpoints("run", every=4, best="min", model=model) as saved:
        for step, score in enumerate([1, 5, 4, 9], 1):
            torch.nn.init.constant_(model.weight, step)
            if step == 2 and not go_on_as(staying):
                await_file("stepped")
                with pytest.warns(ThinwireWarning, match="step 1 is not saved"):
                    saved.close()
                return Path("left").touch()
            saved.step(step, score)
            if step == 2 and 0 not in staying:
                Path("stepped").touch()
                await_file("left")
        return saved.restore(best=True), model.weight.item()


@pytest.mark.parametrize(("staying", "results"), [([1], [None, (1, 1)]), ([1, 0], [(1, 1)] * 2)])
def test_the_best_weights_survive_a_change_of_rank_0(staying, results):
    assert Job(2, scoring, staying).results == results


def closing_after_a_change(rank):
    with Checkpoints("run", model=torch.nn.Linear(1, 1)) as saved:
        saved.save(1)
        saved.step(2)
        go_on_as([1, 0])
        with pytest.warns(ThinwireWarning, match="step 2 is not saved.*ranks have changed"):
            saved.close()


def test_a_close_that_no_step_has_prepared_for_the_new_ranks_says_so():
    assert Job(2, closing_after_a_change).results
    assert sorted(path.name for path in Path("run").iterdir()) == [".lock", "step-00000001"]
