"""`thinwire compare` on scripts, through interruptions, and across machines."""

import json
import re
import shlex
import shutil
import signal
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from support import images
from support.commands import (
    ROOT,
    THINWIRE,
    eventually,
    finish,
    hosts_or_skip,
    in_process,
    script,
    started,
)
from support.comparing import OUT, TINY_TEXT, rows, runs_made

pytestmark = pytest.mark.usefixtures("workdir")

TRAIN = """
    import os, subprocess, sys, time, torch
    from pathlib import Path

    lr, seed = float(sys.argv[1]), int(sys.argv[2])
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    if lr == 7 and rank == 1:
        raise ValueError("no such <b>rate</b>")
    if Path(f"stall-{seed}").exists():
        Path(f"pid-{rank}").write_text(str(os.getpid()))
        time.sleep(1000)
    torch.manual_seed(seed)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
    optimizer = torch.optim.SGD(model.parameters(), lr)
    scaler = torch.amp.GradScaler("cpu")
    for step in range(10):
        total = 0
        for half in range(2):
            loss = model(torch.randn(8, 256)).square().mean() / 2
            scaler.scale(loss).backward()
            total += loss.item()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert not any(map(os.listdir, sys.argv[3:]))
    if sys.argv[3:]:
        leftover = subprocess.Popen(["sleep", "1000"]).pid
        Path(f"leftover-{leftover}").write_text(str(leftover))
    print(f"first 0\\nlast {total}")
    torch.distributed.destroy_process_group()
"""


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def stalled_ranks():
    files = [Path(f"pid-{rank}") for rank in range(2)]
    eventually(lambda: all(file.exists() and file.read_text() for file in files), 120)
    return [int(file.read_text()) for file in files]


def test_a_script_whose_runs_finish_diverge_and_fail():
    flags = ["--methods", "int4", "--lr", "0.1,1e30,7", "--score", r"(?:first|last|sent) (\S+)"]
    done = in_process("compare", *flags, script(TRAIN), "{lr}", "{seed}", "{dir}", status=1)
    good, blown, broken = rows("runs.csv")
    assert (good["steps"], blown["status"]) == ("10", "diverged")
    assert broken["reason"] == "rank 1: ValueError: no such <b>rate</b>"
    assert broken["reason"] in done.stdout
    (logs,) = OUT.glob("runs/int4-seed0-lr7-*")
    for diagnosis in (done.stderr, in_process("explain", logs).stdout):
        assert diagnosis.count('raise ValueError("no such') == 1
    leftovers = [int(path.read_text()) for path in Path().glob("leftover-*")]
    eventually(lambda: leftovers and all(map(is_gone, leftovers)))
    # Both halves of the batch, without the loss scale.
    (stored,) = OUT.glob("runs/int4-seed0-lr0.1-*/result.json")
    last = json.loads(stored.read_text())["outcome"]["curve"][-1]
    assert last[3] == pytest.approx(float(good["score"]), rel=1e-5)
    assert 7 < 20 * 4 * 257 * 256 / float(good["bytes"]) < 8


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_comparison_leaves_no_rank_and_resumes(stop):
    command = ["compare", "--methods", "int4", "--seeds", 0, 1, script(TRAIN), 0.1, "{seed}"]
    Path("stall-1").touch()
    with started(*THINWIRE, *command) as first:
        ranks = stalled_ranks()
        assert "another job is using" in in_process(*command, status=2).stderr
        first.send_signal(stop)
        assert "Traceback" not in finish(first, 130 if stop == signal.SIGINT else -stop).stderr
    eventually(lambda: all(map(is_gone, ranks)))
    Path("stall-1").unlink()
    assert runs_made(in_process(*command)) == ["int4, seed 1"]
    assert float(rows("summary.csv")[0]["score_sd"]) > 0


OWN_CALL = """
    import sys, torch, thinwire

    thinwire.init()
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    thinwire.compress(model, sys.argv[1], optimizer=optimizer)
    for _ in range(3):
        model(torch.randn(8, 256)).square().mean().backward()
        optimizer.step()
"""


@pytest.mark.parametrize(
    ("source", "flags", "reason"),
    [
        ("print('hello')", [], "no optimizer stepped"),
        ("import time; time.sleep(99)", ["--timeout", "1"], "still running after --timeout 1 s"),
        ("import os; os.kill(os.getpid(), 9)", [], "killed by signal 9"),
        (OWN_CALL, [], "pass the method to the script as {method}"),
    ],
    ids=["no-model", "timeout", "killed", "own-hook"],
)
def test_scripts_that_cannot_be_compared(source, flags, reason):
    done = in_process("compare", "--methods", "dense", *flags, script(source), "int8", status=1)
    assert re.search(r"dense +default +1 failed", done.stdout)
    assert reason in rows("runs.csv")[0]["reason"]
    assert reason in (OUT / "report.html").read_text(encoding="utf-8")


def test_a_module_that_takes_the_method_but_ignores_the_seed_on_loopback(workdir, monkeypatch):
    Path(script("#!/bin/sh\nexit 1", "unshare")).chmod(0o755)
    monkeypatch.setenv("PATH", str(workdir), prepend=":")
    script(OWN_CALL)
    done = in_process("compare", "--methods", "bf16", "--seeds", 0, 1, "-m", "train", "{method}")
    assert "loopback; bytes are payloads" in done.stdout
    assert "compressed nothing" not in done.stdout
    assert "different seeds gave the same losses" in done.stdout
    assert float(rows("runs.csv")[0]["bytes"]) == pytest.approx(3 * 2 * 257 * 256, rel=0.01)
    assert (
        "cannot be emulated"
        in in_process("compare", "--methods", "bf16", "--delay", "1ms", "text", status=1).stderr
    )


def test_the_image_recipe_on_three_ranks(workdir):
    images.write_folders(workdir / "data")
    flags = ["--epochs", 2, "--batch-size", 2]
    done = in_process("compare", "--methods", "dgc", "-n", 3, "image", "data", *flags)
    assert "top-1 accuracy" in done.stdout
    assert rows("runs.csv")[0]["status"] == "finished"


def on_each(stack, hosts, *commands):
    """Each machine has a folder of its own."""
    meeting = ["compare", "--nnodes", len(hosts), "--master-addr", hosts[0].address]
    return [
        stack.enter_context(started(*host.prefix, *THINWIRE, *meeting, "--out", node, *command))
        for node, (host, command) in enumerate(zip(hosts, commands, strict=True))
    ]


def test_a_real_link():
    command = ["--methods", "dense", "int4", *TINY_TEXT]
    with hosts_or_skip(2) as hosts, ExitStack() as stack:
        first, second = map(finish, on_each(stack, hosts, command, command))
    assert "2 ranks on 2 machines" in first.stdout
    assert "node 0 has the report" in second.stderr
    dense, int4 = rows("runs.csv", "0")
    assert 5 < float(dense["bytes"]) / float(int4["bytes"]) < 8
    # A run is kept only if the other machine vouches for its own files, too.
    shutil.rmtree(*Path("1/runs").glob("int4-*"))
    with hosts_or_skip(2) as hosts, ExitStack() as stack:
        first, _ = map(finish, on_each(stack, hosts, command, command))
    assert runs_made(first) == ["int4, seed 0"]


def test_machines_with_different_commands():
    command = ["--methods", "dense", *TINY_TEXT]
    with hosts_or_skip(2) as hosts, ExitStack() as stack:
        master, stranger = on_each(stack, hosts, command, [*command, "--steps", 1])
        assert "differs from this one in the command" in finish(stranger, 1).stderr
        finish(stack.enter_context(started(*stranger.args[:-2])))
        assert "turned away a machine that differs in the command" in finish(master).stderr


def test_a_failure_on_another_machine_and_then_the_loss_of_the_master():
    command = ["--methods", "dense", "--lr", "7", "--seeds", 0, 1, script(TRAIN), "{lr}", "{seed}"]
    script(TRAIN.replace("lr == 7", "seed == 0"))
    Path("stall-1").touch()
    with hosts_or_skip(2) as hosts, ExitStack() as stack:
        master, other = on_each(stack, hosts, command, command)
        ranks = stalled_ranks()
        master.kill()
        assert "seed 0, lr 7 failed: rank 1: ValueError" in finish(master, -9).stderr
        assert "node 0 has left the comparison" in finish(other, 1).stderr
    eventually(lambda: all(map(is_gone, ranks)))


def test_the_manuals_example_of_a_script(workdir):
    shutil.copytree(ROOT / "examples", workdir / "examples")
    (line,) = re.findall(
        r"(?m)^thinwire .*examples/ddp.py", (ROOT / "docs/guides/compare.md").read_text()
    )
    with hosts_or_skip(2):
        in_process(*shlex.split(line)[1:])
    dense, own = rows("summary.csv")
    assert max(float(dense["score_mean"]), float(own["score_mean"])) < 0.5
    assert float(dense["bytes_mean"]) > 2 * float(own["bytes_mean"])
