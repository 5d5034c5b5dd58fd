"""A model's wire is saved with it, and restored whenever it is made."""

import os
import shutil
import warnings
from contextlib import contextmanager

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import thinwire
from support.commands import ROOT
from support.forked import Job
from support.ranks import on_ranks
from support.stored import SAVED_AT, StoredRun

pytestmark = pytest.mark.usefixtures("workdir")

DGC = "dgc:density=0.05"


class Run:
    def __init__(self, width=32, wrap=lambda net: net):
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(32, width), nn.Tanh(), nn.Linear(width, 32))
        self.model = DistributedDataParallel(wrap(self.net))
        self.optimizer = torch.optim.SGD(self.net.parameters(), 0.05, momentum=0.9)

    def compress(self, spec=DGC):
        self.wire = thinwire.compress(self.model, spec, optimizer=self.optimizer)
        return self

    def checkpoints(self, **more):
        return thinwire.Checkpoints("run", model=self.model, optimizer=self.optimizer, **more)

    def train(self, first, last):
        for step in range(first, last + 1):
            dice = torch.Generator().manual_seed(10 * step + dist.get_rank())
            self.optimizer.zero_grad()
            self.model(torch.randn(4, 32, generator=dice)).square().mean().backward()
            self.optimizer.step()
        return self

    @property
    def owed(self):
        return [each.clone() for each in self.wire.state_dict()["tensors"].values()]

    @property
    def bits(self):
        return [each.detach().numpy().tobytes() for each in (*self.net.parameters(), *self.owed)]


def saved_run(spec=DGC, *, is_named=False):
    run = Run().compress(spec).train(1, 3)
    with run.checkpoints(wire=run.wire if is_named else None) as saved:
        saved.save(3)
    return run


@contextmanager
def warns_on_rank_0(text):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert [text in str(each.message) for each in caught] == [True] * (dist.get_rank() == 0)


@pytest.mark.parametrize("spec", [DGC, "diloco:interval=4"])
@pytest.mark.parametrize("was_named", [False, True])
@on_ranks(2)
def test_it_resumes_exactly_however_the_wire_is_given(workdir, spec, was_named):
    os.chdir(workdir)
    whole = saved_run(spec, is_named=was_named).train(4, 6).bits
    stored = safetensors.torch.load_file("run/step-00000003/rank-0.safetensors")
    assert len({key.partition("/")[0] for key in stored if "/tensors/" in key}) == 1
    for way in ("named", "found", "late", "late, after a save"):
        run = Run() if way.startswith("late") else Run().compress(spec)
        with run.checkpoints(wire=run.wire if way == "named" else None) as saved:
            assert saved.restore() == 3
            if way.endswith("save"):
                saved.save(3)
                saved.restore()
        if way.startswith("late"):
            run.compress(spec)
        assert run.train(4, 6).bits == whole, way


@on_ranks(2)
def test_each_model_gets_its_own_state_though_its_wrappers_change(workdir):
    os.chdir(workdir)
    first = [Run().compress().train(1, 2), Run(16).compress("sign").train(1, 3)]
    with thinwire.Checkpoints("run", a=first[0].model, b=first[1].net) as saved:
        saved.save(3)
    second = [Run(wrap=lambda net: nn.ModuleDict({"module": net})), Run(16)]
    with thinwire.Checkpoints("run", b=second[1].model, a=second[0].net) as saved:
        saved.restore()
        second[0].compress()
        saved.save(4)  # With one wire, and the state of one that is still to come.
        saved.restore()
    second[1].compress("sign")
    assert [run.bits for run in second] == [run.bits for run in first]


@on_ranks(2)
def test_another_method_starts_from_nothing(workdir):
    os.chdir(workdir)
    saved_run()
    with (run := Run()).checkpoints() as saved, warns_on_rank_0("the state is from 'dgc"):
        saved.restore()
        run.compress("int4")
    assert not any(each.any() for each in run.owed)


@on_ranks(2)
def test_a_state_that_training_has_left_behind_is_never_loaded(workdir):
    os.chdir(workdir)
    saved_run()
    with warns_on_rank_0("with no wire to take them"), (run := Run()).checkpoints() as saved:
        saved.restore()
        run.train(4, 4)
        saved.step(4)
    with (run := Run().compress()).checkpoints(wire=run.wire) as saved:
        assert saved.restore() == 4
    assert not any(each.any() for each in run.owed)


def owed_when_saved(_):
    return saved_run().owed


def owed_when_made_late(_):
    with (run := Run()).checkpoints(keep=1) as saved:
        saved.save(saved.restore() + 1)
        saved.restore()
    return run.compress().owed


def test_another_number_of_ranks_owes_the_same():
    before, after = Job(3, owed_when_saved).results, Job(2, owed_when_made_late).results
    for number, owed in enumerate(after[1]):
        assert owed.any()
        torch.testing.assert_close(owed, torch.stack([each[number] for each in before]).mean(0))


@on_ranks(2)
def test_a_named_wire_of_format_1_is_found_without_its_name(workdir):
    os.chdir(workdir)
    if dist.get_rank() == 0:
        shutil.copytree(ROOT / "tests/checkpoints/stored/dgc", "run")
    dist.barrier()
    run = StoredRun("dgc", "unused")
    with thinwire.Checkpoints("run", model=run.model) as saved:
        assert saved.restore() == SAVED_AT
    held = safetensors.torch.load_file(f"run/held-{dist.get_rank()}.safetensors")
    for key, tensor in run.wire.state_dict()["tensors"].items():
        assert torch.equal(tensor, held[f"wire/{key}"])
