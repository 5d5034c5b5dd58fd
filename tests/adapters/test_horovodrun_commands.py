"""Commands that were written for horovodrun."""

import sys
from pathlib import Path
from unittest import mock

import pytest

from support.commands import in_process, script, thinwire
from thinwire.cli import run

pytestmark = pytest.mark.usefixtures("workdir")


def test_a_whole_command_runs():
    source = """
        import os, sys
        import horovod, horovod.torch as hvd
        from horovod.common.exceptions import HorovodInternalError
        from horovod.torch.elastic.state import StateHandler

        def place(scale):
            return scale * int(os.environ["HOROVOD_RANK"]), hvd.size()

        results = horovod.run(place, args=(10,), num_proc=2)
        if hvd.rank() == 0:
            print(results, sys.argv[1:])
    """
    flags = ["-np", "2", "-H", "localhost:2", "--gloo", "--fusion-threshold-mb", "32"]
    done = thinwire("run", *flags, "python", script(source), "-np", "--gloo")
    assert done.stdout == "[(0, 2), (10, 2)] ['-np', '--gloo']\n"
    assert done.stderr.count("\n") == 1
    assert "no effect here: --gloo, --fusion-threshold-mb" in done.stderr


def understood(command):
    with mock.patch.object(run, "run_script") as started:
        run.main(command.split())
    return started.call_args.args


@pytest.mark.parametrize(
    ("command", "name", "arguments", "mode"),
    [
        ("python train.py -u", "train.py", "-u", ""),
        ("python3.11 -u -m pack.train -m", "pack.train", "-m", "module"),
        ("python3 -O train.py", sys.executable, "-u -O train.py", "no_python"),
        ("env/bin/python train.py", "env/bin/python", "-u train.py", "no_python"),
        ("--no-python python train.py", "python", "train.py", "no_python"),
    ],
)
def test_python_before_the_script(command, name, arguments, mode):
    _, got = understood(command)
    assert (got.name, got.arguments, got.compat) == (name, arguments.split(), False)
    assert (got.module, got.no_python) == (mode == "module", mode == "no_python")


@pytest.mark.parametrize(
    ("source", "compat"),
    [
        ("import horovod.torch as hvd", True),
        ("import torch, horovod.torch as hvd", True),
        ("def main(): from grace_dl.dist.helper import grace_from_params", True),
        ("import horovod_notes; from .horovod import size", False),
        ("import (", False),
    ],
)
def test_a_horovod_script_after_python_needs_no_flag(source, compat):
    assert understood(f"-n 2 python {script(source)}")[1].compat == compat


@pytest.mark.parametrize("command", ["bash go.sh", "env A=1 python t.py", "./go.sh", "./go"])
def test_another_program_runs_only_under_a_flag_of_horovodruns(command):
    Path("env").mkdir()
    for name in ("go.sh", "go"):
        Path(name).write_text("#!/bin/bash\npython t.py\n")
    _, got = understood(f"-np 2 {command}")
    assert ([got.name, *got.arguments], got.no_python, got.compat) == (command.split(), True, True)
    assert "--no-python" in in_process("run", "-n", "2", *command.split(), status=2).stderr


@pytest.mark.parametrize("first", ["", "#!/usr/bin/env python3", "#!/bin/sh"])
def test_a_python_script_needs_no_suffix(first):
    Path("test").write_text(f"{first}\nimport torch\n")
    assert not understood("-np 2 test")[1].no_python


def test_flags_that_have_a_counterpart():
    launch, got = understood(
        "-np4 --start-timeout=30 --elastic-timeout 40 --network-interface none0,lo --reset-limit 3 "
        "--stall-check-warning-time-seconds 9 --stall-check-shutdown-time-seconds 0 "
        "--blacklist-cooldown-range 1 2 --no-autotune --output-filename logs train.py"
    )
    assert (got.name, got.compat, launch.nproc_per_node) == ("train.py", True, "4")
    assert (launch.join_timeout, launch.restart_timeout, launch.max_restarts) == (30, 40, 3)
    assert (launch.hang_warning, launch.hang_timeout) == (9, None)
    assert (launch.local_addr, launch.run_dir.name) == ("127.0.0.1", "logs")


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("-H a:2,b:2 x.py", "--nnodes MACHINES"),
        ("--min-np 2 x.py", "--nnodes MIN:MAX --keep-going"),
        ("-np 4 --nnodes 2 x.py", "counts this machine's ranks"),
        ("--network-interface none0 x.py", "this machine has lo"),
        ("-np", "needs a value"),
        ("python", "name a script"),
    ],
)
def test_what_cannot_be_followed_says_what_to_do(command, advice):
    assert advice in in_process("run", *command.split(), status=2).stderr
