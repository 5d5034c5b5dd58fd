"""Jobs under the real mpirun and Slurm, and in pods that are only Kubeflow's variables."""

import contextlib
import re
import shutil
import sys
from pathlib import Path

import pytest

from support.commands import (
    ROOT,
    THINWIRE,
    eventually,
    finish,
    hosts_or_skip,
    run,
    script,
    started,
)
from support.slurm import slurm_or_skip

pytestmark = pytest.mark.usefixtures("workdir")

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
REPORT = """
import os, torch, thinwire
job = thinwire.init()
total = torch.tensor(job.rank + 1)
torch.distributed.all_reduce(total)
os.write(1, f"rank {job.rank} of {job.world_size}, local {job.local_rank}, sum {total}\\n".encode())
"""
ON_ONE_MACHINE = ["rank 0 of 2, local 0, sum 3", "rank 1 of 2, local 1, sum 3"]
ON_TWO_MACHINES = ["rank 0 of 2, local 0, sum 3", "rank 1 of 2, local 0, sum 3"]

needs_mpirun = pytest.mark.skipif(
    not shutil.which("ompi_info"), reason="Open MPI is not installed; Debian has openmpi-bin"
)


def reports(output):
    return sorted(re.findall(r"(?m)^rank \d+ of .*", output))


@pytest.fixture
def slurm():
    with slurm_or_skip() as running:
        yield running


@needs_mpirun
def test_a_recipe_under_mpirun_is_one_job():
    Path("story.txt").write_text("One, two, three.\n" * 200)
    flags = ["--layers", "1", "--width", "32", "--context", "16", "--steps", "4"]
    # A flag for the launcher must not make each rank start a job of its own.
    flags += ["--compress", "int4", "--run-dir", "run", "--hang-timeout", "100"]
    with hosts_or_skip(1) as [host]:
        command = [*host.prefix, *MPIRUN, "-n", "2", *THINWIRE, "text", "train", "story.txt"]
        assert run(*command, *flags).stdout.count("the model is in") == 1
    assert len(list(Path("run").glob("step-*4/rank-*.safetensors"))) == 2


@needs_mpirun
def test_mpirun_on_two_machines_finds_rank_0_or_says_what_to_export(workdir):
    with hosts_or_skip(2) as (first, second):
        for host in (first, second):  # With several addresses, a machine must be told which to use.
            run(*host.prefix, "ip", "address", "flush", "to", host.control_address)
        # In place of ssh. Daemons that share a host name would also share their files.
        entry = " ".join(second.prefix).replace("--user ", "")
        shell = workdir / "remote-shell"
        shell.write_text(f'#!/bin/sh\nshift\nexec {entry} unshare -u sh -c "hostname other; $*"\n')
        shell.chmod(0o755)
        mpirun = [*first.prefix, *MPIRUN, "--mca", "plm_rsh_agent", shell]
        mpirun += ["-x", "GLOO_SOCKET_IFNAME=eth0"]
        python = [sys.executable, script(REPORT)]
        done = run(*mpirun, "--host", f"{first.address},{second.address}", "-n", "2", *python)
        assert reports(done.stdout) == ON_TWO_MACHINES

        swapped = ["--host", second.address, "-n", "1", *python, ":"]
        swapped += ["--host", first.address, "-n", "1", *python]
        errors = run(*mpirun, *swapped, status=1).stderr
        assert "rank 0 is on other, and not where mpirun is" in errors
        assert "mpirun -x MASTER_ADDR=HOST" in errors


@pytest.mark.parametrize("launcher", [[sys.executable], [*THINWIRE, "run"]], ids=["init", "run"])
def test_kubeflow_pods_form_one_job(launcher):
    name = script(REPORT)
    with hosts_or_skip(2) as hosts, contextlib.ExitStack() as stack:
        shared = {"PET_NNODES": "2", "PET_NPROC_PER_NODE": "1", "GLOO_SOCKET_IFNAME": "eth0"}
        shared |= {"PET_MASTER_ADDR": hosts[0].address, "PET_MASTER_PORT": "23456"}
        pods = [
            stack.enter_context(
                started(*host.prefix, *launcher, name, PET_NODE_RANK=str(number), **shared)
            )
            for number, host in enumerate(hosts)
        ]
        assert [finish(pod).stdout.strip() for pod in pods] == ON_TWO_MACHINES


def test_srun_starts_ranks_and_a_bare_batch_script_runs_alone(slurm):
    command = [sys.executable, script(REPORT)]
    assert reports(slurm("srun", "-n", "2", *command)) == ON_ONE_MACHINE
    # Submitted from inside a step, the script inherits that step's variables.
    submit = f"[ $SLURM_PROCID = 1 ] || sbatch -n 2 -o bare.out --wrap '{' '.join(command)}'"
    slurm("srun", "-n", "2", "sh", "-c", submit)
    eventually(lambda: not slurm("squeue", "-h"), seconds=100)
    output = Path("bare.out").read_text()
    assert reports(output) == ["rank 0 of 1, local 0, sum 1"]
    assert "this Slurm job has 2 tasks, but srun did not start the script" in output


def test_the_sbatch_example_is_requeued_and_loses_nothing(slurm):
    example = [sys.executable, ROOT / "examples" / "resumable.py"]
    batch = ROOT / "examples" / "requeue.sbatch"
    job = slurm("sbatch", "--parsable", "-o", "job.out", batch, *example, "--steps", 10**9)

    def starts():
        text = Path("job.out").read_text() if Path("job.out").exists() else ""
        return [int(step) for step in re.findall(r"starting from step (\d+) on 2 ranks", text)]

    eventually(lambda: len(starts()) == 1)
    slurm("scancel", "--signal=USR1", job)  # What the time limit's warning does.
    eventually(lambda: len(starts()) == 2, seconds=100)
    slurm("srun", "--partition=urgent", "-n", "2", "true")
    eventually(lambda: len(starts()) == 3, seconds=100)
    assert slurm.field(job, "Restarts") == "2"
    slurm("scancel", job)
    eventually(lambda: not slurm("squeue", "-h"))
    assert slurm.field(job, "JobState") == "CANCELLED"

    last = max(int(path.name[5:]) for path in Path("runs/resumable").glob("step-????????"))
    assert 0 == starts()[0] < starts()[1] < starts()[2] < last, Path("job.out").read_text()
    for folder in ("runs/resumable", "runs/whole"):
        slurm("srun", "-n", "2", *example, "--steps", last + 5, "--run-dir", folder)
    resumed, whole = (Path(f"runs/{run}/weights.safetensors") for run in ("resumable", "whole"))
    assert resumed.read_bytes() == whole.read_bytes()
