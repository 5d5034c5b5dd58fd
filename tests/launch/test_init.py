import pytest

import thinwire
from thinwire.worker import job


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
        (
            {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "65536"},
            "MASTER_PORT must be from 1 to 65535",
        ),
    ],
)
def test_a_half_set_environment_is_refused(monkeypatch, environment, message):
    monkeypatch.setattr(job.dist, "is_initialized", lambda: False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(thinwire.UsageError, match=message):
        thinwire.init()
