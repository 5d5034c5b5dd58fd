"""The training libraries in jobs of their own, each of which takes seconds to start."""

import re
import sys
from pathlib import Path

import pytest
import torch

from support import forked  # noqa: F401  It lets a script import `support`.
from support.commands import THINWIRE, eventually, hosts_or_skip, run, script, started, thinwire
from support.trainers import WIDTH

pytestmark = pytest.mark.usefixtures("workdir")

PRELUDE = """
import os, sys, warnings
from pathlib import Path
import torch
from support import trainers
from support.trainers import TRAIN, Plan
"""


@pytest.mark.parametrize("library", ["lightning", "accelerate", "transformers"])
def test_the_compress_flag_needs_no_edit(library):
    # Without a spec, these runs make no call to thinwire, and start their own process group.
    options = "strategy='ddp', devices=2" if library == "lightning" else ""
    name = script(f"{PRELUDE}\nTRAIN[{library!r}](Plan(None, epochs=100), {options})")
    with hosts_or_skip(1) as [host]:
        done = run(*host.prefix, *THINWIRE, "run", "-n", "2", "--compress", "int4", name)
        table = Path(f"/proc/{host.holder}/net/dev").read_text()
    assert re.search(r"300 steps sent .* 7.\d× fewer bytes", done.stderr), done.stderr
    on_loopback, dense = int(table.partition("lo:")[2].split()[8]), 2 * 300 * 4 * 2 * WIDTH**2
    assert dense / 8 < on_loopback < dense / 4


def test_another_number_of_ranks_takes_the_mean_of_the_residuals():
    source = """
import thinwire
from thinwire.sync.wire import Wire

rank, resumes = thinwire.init().rank, sys.argv[1] == "resume"
load = Wire.load_state_dict

def record(wire):
    torch.save(wire.state_dict()["tensors"], f"{library}-{sys.argv[1]}-{rank}.pt")

Wire.load_state_dict = lambda wire, state: (load(wire, state), record(wire))
for library in ("lightning", "accelerate", "transformers"):
    result = TRAIN[library](Plan("sign", 1 + resumes, Path(library), resumes))
    assert result.wire.stats().steps == 3 + 3 * resumes
    if not resumes:
        record(result.wire)
"""
    name = script(PRELUDE + source)
    thinwire("run", "-n", "3", name, "save")
    assert "ThinwireWarning" not in thinwire("run", "-n", "2", name, "resume").stderr
    for library in ("lightning", "accelerate", "transformers"):
        saved = [torch.load(f"{library}-save-{rank}.pt") for rank in range(3)]
        mean = {key: sum(each[key] for each in saved) / 3 for key in saved[0]}
        assert all(each.any() for each in mean.values())
        for rank in range(2):
            loaded = torch.load(f"{library}-resume-{rank}.pt")
            torch.testing.assert_close(loaded, mean, rtol=1e-5, atol=1e-9)


def test_one_process_is_told_once_and_trains_on():
    source = """
warnings.simplefilter("always")
for library in ("lightning", "accelerate", "transformers"):
    options = {"strategy": "auto", "devices": 1} if library == "lightning" else {}
    result = TRAIN[library](Plan("dgc", 1, Path(library), clip=1.0), **options)
    assert result.wire is None and result != trainers.Result(trainers.Net(), None)
    if library == "transformers":
        result.trainer.train(resume_from_checkpoint=True)
"""
    errors = run(sys.executable, script(PRELUDE + source)).stderr
    assert errors.count("ThinwireWarning: this is one process without DDP") == 3
    assert errors.count("ThinwireWarning") == 3


def test_lightning_saves_after_an_exception_on_rank_0_alone():
    source = """
import lightning.pytorch as pl
from thinwire.adapters import lightning

class Fail(pl.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.is_global_zero and trainer.global_step == 2:
            raise KeyError("the fault")

lightning._PATIENCE_SECONDS = 0.5
callbacks = [Fail(), pl.callbacks.OnExceptionCheckpoint(".", "failed")]
TRAIN["lightning"](Plan("sign", folder=Path()), callbacks=callbacks, strategy="ddp", devices=2)
"""
    # Lightning's own barrier then waits for the other rank, until the job is ended.
    command = [*THINWIRE, "run", "-n", "2", script(PRELUDE + source)]
    with started(*command):
        eventually(Path("failed.ckpt").exists, seconds=150)
    [state] = torch.load("failed.ckpt")["thinwire"]["ranks"]
    assert (state["rank"], state["world_size"], state["counters"]["steps"]) == (0, 2, 2)
