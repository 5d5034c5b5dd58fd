import sys

import pytest

import thinwire
from support.commands import ROOT, run
from thinwire.worker import job

EXAMPLE = ROOT / "examples" / "compress.py"
TORCHRUN = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]


@pytest.mark.parametrize(
    ("launcher", "ranks"),
    [
        ([], 1),
        ([*TORCHRUN, "--local-addr=127.0.0.1", "--nproc-per-node=2"], 2),
        (["-m", "thinwire", "run", "-n", "3"], 3),
    ],
    ids=["python", "torchrun", "thinwire"],
)
def test_the_example_learns_under_every_launcher(launcher, ranks, workdir):
    words = run(sys.executable, *launcher, EXAMPLE).stdout.splitlines()[-1].split()
    assert float(words[1].rstrip(",")) < 0.5
    assert int(words[-2]) == ranks


def test_the_back_end_follows_the_hardware(monkeypatch):
    assert job.choose_backend(gpus=0, local_ranks=4) == "gloo"
    monkeypatch.setattr(job.dist, "is_nccl_available", lambda: False)
    assert job.choose_backend(gpus=2, local_ranks=2) == "gloo"
    monkeypatch.setattr(job.dist, "is_nccl_available", lambda: True)
    assert job.choose_backend(gpus=2, local_ranks=2) == "cpu:gloo,cuda:nccl"
    with pytest.warns(thinwire.ThinwireWarning, match="4 ranks share 2 GPU"):
        assert job.choose_backend(gpus=2, local_ranks=4) == "gloo"


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"WORLD_SIZE": "2"}, "lacks RANK, MASTER_ADDR, MASTER_PORT"),
        ({"WORLD_SIZE": "two"}, "must be a whole number"),
        ({"RANK": "1"}, "WORLD_SIZE must be larger"),
    ],
)
def test_a_half_set_environment_is_refused(monkeypatch, environment, message):
    monkeypatch.setattr(job.dist, "is_initialized", lambda: False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(thinwire.UsageError, match=message):
        thinwire.init()
