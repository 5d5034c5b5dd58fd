"""No checkpoint that its user wants is deleted, or never written."""

import math
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

from support.commands import ROOT
from support.forked import Job
from thinwire import Checkpoints, ThinwireError, ThinwireWarning, UsageError

pytestmark = pytest.mark.usefixtures("workdir")


def steps_in(folder="run"):
    return sorted(int(path.name[5:]) for path in Path(folder).glob("step-*"))


def train(saved, model, steps, scores=None):
    """The weights tell the step."""
    for step in steps:
        nn.init.constant_(model.weight, step)
        saved.step(step, (scores or {}).get(step))


def run(steps, scores=None, **options):
    with Checkpoints("run", model=(model := nn.Linear(2, 1)), **{"every": 1} | options) as saved:
        saved.restore()
        train(saved, model, steps, scores)


def restored(folder="run", **options):
    with Checkpoints(folder, model=(model := nn.Linear(2, 1))) as saved:
        step = saved.restore(**options)
    assert model.weight.tolist() == [[step, step]]
    return step


def test_a_score_without_a_direction_keeps_both_ends_and_is_never_guessed():
    scores = {1: 0.5, 2: 0.1, 3: 0.9, 4: 0.4, 5: 0.6, 6: 0.3}
    run(range(1, 5), scores, keep=1)
    run(range(5, 7), scores, keep=1)
    assert steps_in() == [2, 3, 6]
    with pytest.raises(UsageError, match=r"'min'\) loads step 2.*'max'\) loads step 3"):
        restored(best=True)
    assert (restored(best="min"), restored(best="max")) == (2, 3)


def test_the_folder_remembers_the_direction_and_a_turn_deletes_nothing():
    scores = {1: 0.5, 2: 0.9, 3: 0.1, 4: 0.4, 5: 0.6, 6: 0.3, 7: 0.7}
    run(range(1, 3), scores, keep=1, best="max")
    run(range(3, 6), scores, keep=1)
    assert (steps_in(), restored(best=True)) == ([2, 5], 2)
    with pytest.raises(ThinwireError, match="step 3: it is not there"):
        restored(best="min")
    run(range(6, 8), scores, keep=1, best="min")
    assert (steps_in(), restored(best=True)) == ([2, 5, 6, 7], 6)


@pytest.mark.parametrize(
    ("keeps", "expected"),
    [
        ((None, 2, 2), [1, 2, 3, 4, 11, 12]),
        ((3, 1, 1), [2, 3, 4, 12]),
        ((2, None, 2), [3, 4, 5, 6, 7, 8, 11, 12]),
        ((2, 2, 2), [11, 12]),
    ],
)
def test_what_a_larger_keep_kept_stays(keeps, expected):
    for number, keep in enumerate(keeps):
        run(range(4 * number + 1, 4 * number + 5), keep=keep)
    assert steps_in() == expected


def test_a_folder_of_format_1_loses_nothing():
    shutil.copytree(ROOT / "tests/checkpoints/format-1", "run")
    with pytest.warns(ThinwireWarning, match="omits"):
        run(range(3, 6), keep=1)
    run(range(6, 9), keep=1)
    assert steps_in() == [2, 8]


class Holder:
    def __init__(self, model):
        self.model = model

    def state_dict(self):
        return {"inner": self.model.state_dict()}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["inner"])


@pytest.mark.parametrize(
    ("name", "value", "wrap"),
    [
        ("0.weight", math.nan, lambda model: model),
        ("0.bias", -math.inf, lambda model: model),
        ("1.running_var", math.inf, lambda model: model),
        ("0.weight", math.nan, Holder),
    ],
)
def test_the_last_finite_checkpoint_is_kept_and_restored(name, value, wrap):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    with Checkpoints("run", keep=2, best="min", model=wrap(model)) as saved:
        saved.save(1)
        saved.save(2, 1.0)
        saved.save(3)
        model.state_dict()[name].view(-1)[-1] = value
        with pytest.warns(ThinwireWarning, match="step 3 is not saved again"):
            saved.save(3)
        for step in range(4, 8):
            with pytest.warns(ThinwireWarning, match="not finite any more"):
                saved.save(step, 0.0)
        assert steps_in() == [2, 3, 6, 7]
        with pytest.warns(ThinwireWarning, match="from step 3.*7: its weights are not finite"):
            assert saved.restore() == 3
        assert model.state_dict()[name].isfinite().all()
        assert saved.restore(best=True) == 2


def test_a_run_that_was_never_finite_is_refused():
    with Checkpoints("run", model=(model := nn.Linear(2, 1))) as saved:
        nn.init.constant_(model.weight, math.nan)
        with pytest.warns(ThinwireWarning, match="not finite"):
            saved.save(1)
    with pytest.raises(ThinwireError, match="step 1: its weights are not finite"):
        restored()


def test_a_diverged_folder_of_format_1_resumes_from_its_last_finite_step():
    shutil.copytree(ROOT / "tests/checkpoints/stored/diverged", "run")
    with pytest.warns(ThinwireWarning, match="step 2: its weights are not finite"):
        assert restored() == 1


def test_masks_and_other_buffers_are_no_divergence():
    model = nn.Linear(2, 1)
    model.forbidden = nn.Parameter(torch.tensor([0, -math.inf]))
    model.register_buffer("worst_loss", torch.zeros(()))
    with Checkpoints("run", model=model) as saved:
        model.worst_loss.fill_(math.nan)
        saved.save(1)
        assert saved.restore() == 1


def test_the_best_score_counts_at_a_step_that_is_not_saved():
    scores = {step: abs(step - 13) for step in range(1, 41)}
    run(range(1, 18), scores, every=10, keep=1)
    run(range(18, 25), scores, every=10, keep=1)
    assert (restored(best="min"), restored(best="max"), restored()) == (13, 1, 24)
    assert steps_in("run/between-saves") == [1, 13]
    run(range(25, 41), scores, every=10, keep=1)
    assert (steps_in("run/between-saves"), restored(best="max")) == ([13], 40)


def score_on_rank_0(rank, folder):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters())
    folder = folder.format(rank=rank)
    with Checkpoints(folder, best="max", model=model, optimizer=optimizer) as saved:
        train(saved, model, range(1, 8), {} if rank else {2: 0.3, 4: 0.8, 6: 0.5})
        assert (saved.restore(best=True), model.weight.tolist()) == (4, [[4, 4]])
    return restored(folder), restored(folder, best=True)


@pytest.mark.parametrize("folder", ["run", "machine-{rank}"])
def test_only_rank_0_need_know_a_score_and_loading_the_best_keeps_the_last(folder):
    assert Job(2, score_on_rank_0, folder).results == [(7, 4)] * 2
