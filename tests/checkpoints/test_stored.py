"""Checkpoints that the first release wrote open whole, and train on."""

import shutil

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

from support.commands import ROOT
from support.models import assert_ranks_agree, flat
from support.ranks import on_ranks
from support.stored import END_OF_EPOCH, RANKS, RUNS, SAVED_AT, StoredRun

STORED = ROOT / "tests/checkpoints/stored"


def error_of(run):
    with run.wire.synced(), torch.no_grad():
        assert_ranks_agree(flat(run.net.parameters()))
        error = run.loss(run.net.eval(), slice(None))
    run.net.train()
    return error


@pytest.mark.parametrize("name", RUNS)
@on_ranks(RANKS)
def test_all_that_a_run_held_comes_back_and_it_trains_on(name, tmp_path):
    if dist.get_rank() == 0:
        shutil.copytree(STORED / name, tmp_path / "run")
    dist.barrier()
    held = safetensors.torch.load_file(STORED / name / f"held-{dist.get_rank()}.safetensors")
    rest = held.pop("rest")
    run = StoredRun(name, tmp_path / "run")
    with run.saved as saved:
        assert saved.restore() == SAVED_AT
        assert run.wire.stats().method == name.removeprefix("auto-")
        torch.testing.assert_close(run.tensors(), held, rtol=0, atol=0)
        before, steps = error_of(run), run.steps()
        assert torch.equal(torch.cat([next(steps) for _ in range(SAVED_AT, END_OF_EPOCH)]), rest)
        for _ in range(END_OF_EPOCH, 60):
            next(steps)
        saved.save(60)
        assert error_of(run) < before / 2
        assert saved.restore() == 60
