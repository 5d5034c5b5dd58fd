"""Checkpoints and the loader, under `thinwire run`."""

import json
import signal
from pathlib import Path

import pytest

from support.commands import THINWIRE, eventually, finish, hosts_or_skip, script, started, thinwire
from support.jobs import diagnosis_in, fails, job

pytestmark = pytest.mark.usefixtures("workdir")

ENDLESS = """
    import itertools, pathlib, sys, time, torch, thinwire
    job = thinwire.init()
    saved = thinwire.Checkpoints(sys.argv[1], model=torch.nn.Linear(1, 1))
    # Torch's workers die of either signal, and take their parent with them.
    batches = torch.utils.data.DataLoader(range(10**6), num_workers=1)
    for step, _ in enumerate(batches, 1):
        pathlib.Path(f"training-{job.rank}").touch()
        time.sleep(float(sys.argv[2]))
        saved.step(step)
    """


def await_training():
    eventually(lambda: len(list(Path().glob("training-*"))) == 2)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_the_launcher_saves_and_does_not_restart(number):
    flags = ["-n", 2, "--max-restarts", 1, "--run-dir", "run"]
    with started(*THINWIRE, "run", *flags, script(ENDLESS), "saved", 0.05) as process:
        await_training()
        process.send_signal(number)
        shown = finish(process, 128 + number).stderr
    assert diagnosis_in()["cause"] == "preempted"
    assert "error" not in shown
    (step,) = Path("saved").glob("step-*")
    assert f"on {number.name}, saved step {int(step.name[5:])} in saved" in shown


def test_a_signal_to_one_machine_gives_the_other_time_to_save():
    with hosts_or_skip(2) as hosts:
        flags = ["--nnodes", 2, "--master-addr", hosts[0].address, "--rdzv-id=a", script(ENDLESS)]
        commands = [[*host.prefix, *THINWIRE, "run", *flags] for host in hosts]
        with started(*commands[0], "a", 3) as first, started(*commands[1], "b", 3) as second:
            await_training()
            second.send_signal(signal.SIGTERM)
            for process in (first, second):
                assert "warning[preempted]" in finish(process, 143).stderr
    assert [p.name for p in Path("a").glob("step-*")] == [p.name for p in Path("b").glob("step-*")]


LOADING = """
    import thinwire
    class Images(list):
        def __getitem__(self, index):
            if index == 5:
                {fault}
            return index
    list(thinwire.DataLoader(Images(range(8)), 2, num_workers=1, max_bad={max_bad}))
    dist.barrier()
    """
CORRUPT = "raise OSError('image file is truncated')"


def test_bad_samples_are_listed_in_the_run_folder_which_is_then_kept():
    thinwire("run", "-n", 2, job(LOADING.format(fault=CORRUPT, max_bad=1)))
    (listed,) = Path("thinwire-runs").glob("*/bad-samples.jsonl")
    assert json.loads(listed.read_text())["index"] == 5


def test_a_bad_sample_is_diagnosed():
    verdict, shown = fails(LOADING.format(fault=CORRUPT, max_bad=0))
    assert verdict == ("corrupt-sample", 1)
    assert "cannot load sample 5" in shown
    assert "allow more than 0 with max_bad" in shown
    assert "raise OSError" in shown


def test_a_rank_that_waits_in_the_loader_is_not_blamed_for_a_blocked_sample():
    # Every rank reads sample 5, to compare datasets.
    # Rank 0 has been idle for longer, and would lose a tie.
    fault = "rank and (print('reading', time.sleep(1.5)), time.sleep(99))"
    verdict, shown = fails(LOADING.format(fault=fault, max_bad=0), "--hang-timeout", 4)
    assert verdict == ("rank-stalled", 1)
    assert "rank 0  waiting in a loader, at train.py:" in shown
    assert "its loader worker 0" in shown
    assert "time.sleep(99)" in shown


def test_an_elastic_job_that_is_down_to_one_machine_takes_in_another():
    source = """
        import os, pathlib, time
        pathlib.Path("size-" + os.environ["WORLD_SIZE"]).touch()
        time.sleep(99 * (os.environ["WORLD_SIZE"] == "1"))
        """
    with hosts_or_skip(2) as hosts:
        flags = ["--nnodes", "1:2", "--master-addr", hosts[0].address]
        flags += ["--rdzv-conf", "last_call_timeout=1", script(source)]
        with started(*hosts[0].prefix, *THINWIRE, "run", *flags) as first:
            eventually(Path("size-1").exists)
            with started(*hosts[1].prefix, *THINWIRE, "run", *flags) as second:
                finish(second)
                assert "another machine has joined" in finish(first).stderr
