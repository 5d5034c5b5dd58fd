"""`thinwire run` on one machine."""

import json
import socket
from pathlib import Path

import pytest

from support.commands import in_process, script, thinwire
from thinwire.basics.cores import threads_for_each, usable_cores
from thinwire.cli.horovodrun import Flags
from thinwire.cli.run import split_at_script

pytestmark = pytest.mark.usefixtures("workdir")

DESCRIBE = """
    import json, os, sys
    facts = dict(argv=sys.argv, name=__name__, path=sys.path[0], torch="torch" in sys.modules)
    with open(f"rank{os.environ['RANK']}.json", "w") as file:
        json.dump(facts | dict(os.environ), file)
    print("hello from", os.environ["RANK"])
"""


def described(rank):
    return json.loads(Path(f"rank{rank}.json").read_text())


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("-n 2 train.py", "-n 3 --help"),
        ("--nproc_per_node 2 --standalone train.py", "--compress x"),
        ("--nnodes=1 -m package.train", "-m"),
        ("--compress dgc:density=0.1 train.py", ""),
    ],
)
def test_the_scripts_arguments_are_its_own(ours, theirs):
    assert split_at_script(f"{ours} {theirs}".split(), Flags()) == (ours.split(), theirs.split())


def test_the_script_starts_as_under_python(workdir, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    (workdir / "site").mkdir()
    script("import os; os.environ['THEIRS'] = 'ran'", "site/sitecustomize.py")
    arguments = ["--help", "a b", "$$ ${local_rank}", ""]
    done = thinwire(
        "run", "-n2", "--compress", "int8", script(DESCRIBE), *arguments, PYTHONPATH="site"
    )
    facts = described(1)
    assert facts["argv"] == ["train.py", *arguments]
    assert (facts["name"], facts["path"], facts["torch"]) == ("__main__", str(workdir), False)
    assert (facts["LOCAL_RANK"], facts["WORLD_SIZE"], facts["THEIRS"]) == ("1", "2", "ran")
    assert (facts["MASTER_ADDR"], facts["GLOO_SOCKET_IFNAME"][:2]) == ("127.0.0.1", "lo")
    assert facts["OMP_NUM_THREADS"] == str(threads_for_each(2))
    assert not Path("thinwire-runs").exists()
    assert "--compress had NO EFFECT: the script trained no DistributedDataParallel" in done.stderr


def test_torchruns_flags():
    script(DESCRIBE)
    flags = "--standalone --nnodes 1 --nproc_per_node=2 --max_restarts 1 --rdzv_id job7 --tee 3"
    done = thinwire("run", *flags.split(), "--log-dir", "logs", "-m", "train", OMP_NUM_THREADS="5")
    assert "[default1]:hello from 1" in done.stdout
    assert [path.read_text() for path in Path("logs").rglob("rank-1.log")] == ["hello from 1\n"]
    facts = described(0)
    assert (facts["TORCHELASTIC_RUN_ID"], facts["OMP_NUM_THREADS"]) == ("job7", "5")


def test_a_taken_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = thinwire("run", "--master-port", port, script(""), status=1)
    assert "error[port-in-use]" in done.stderr
    assert f"port {port} is in use" in done.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-n 0", "-n takes a number from 1 to 256"),
        ("-n two", "-n takes a number"),
        ("--compress dgx", "unknown method 'dgx'; choose from: auto, dense"),
        ("--compress topk:density=2", "density must be a number in (0, 1]"),
        ("--nnodes 2", "needs --master-addr"),
        ("--nnodes 3:2", "--nnodes takes N or MIN:MAX"),
        ("--nnodes 2 --master-addr localhost --node-rank 2", "--node-rank must be from 0 to 1"),
        ("--nnodes 2 --rdzv-endpoint localhost:99999", "--rdzv-endpoint takes HOST or HOST:PORT"),
        ("--rdzv-conf soon", "KEY=VALUE"),
        ("--rdzv-conf join_timeout=soon", "not a whole number"),
        ("--max-restarts -1", "0 or more"),
        ("--hang-timeout 0", "1 second or more"),
        ("--run-dir train.py", "is a file"),
        ("--tee all", "--tee takes"),
        ("-m --no-python", "cannot go with"),
        ("--no-python", "not an executable"),
    ],
)
def test_wrong_flags(flags, message):
    assert message in in_process("run", *flags.split(), script(""), status=2).stderr


def test_a_missing_script():
    assert "there is no file 'trian.py'" in in_process("run", "trian.py", status=2).stderr


def test_a_containers_quota_limits_the_cores(workdir):
    (workdir / "cpu.max").write_text("50000 100000\n")
    assert usable_cores(workdir) == 1
    (workdir / "cpu.max").write_text("max 100000\n")
    assert usable_cores(workdir) == usable_cores(workdir / "absent")
