"""Every fault that a CPU can provoke, provoked for real, and its output explained.

Each runs in a fork of one process that has imported torch, which saves seconds a fault.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from support.commands import in_process

FORKER = """
import json, os, runpy, sys, torch, torch._dynamo
for line in sys.stdin:
    folder = json.loads(line)
    if not os.fork():
        os.chdir(folder)
        os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
        os.dup2(1, 2)
        sys.path.insert(0, folder)
        sys.argv = [folder + "/train.py"]
        runpy.run_path(sys.argv[0], run_name="__main__")
        break
    print(os.wait()[1], flush=True)
"""
PRELUDE = """
import ctypes, datetime, io, os, resource, socket, subprocess, sys, time
import torch, torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

def two_ranks(seconds=30):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    rank = int(os.fork() == 0)
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", datetime.timedelta(seconds=30), 2, rank)
    return rank, dist.new_group(timeout=datetime.timedelta(seconds=seconds))

class Samples(torch.utils.data.Dataset):
    def __init__(self, read): self.read = read
    def __len__(self): return 400
    def __getitem__(self, index): return self.read(index)

def alone(backend="gloo"):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group(backend, store=dist.HashStore(), world_size=1, rank=0)

def sharded():
    from torch.distributed import device_mesh, tensor
    alone()
    return tensor.distribute_tensor(torch.ones(2, 2), device_mesh.init_device_mesh("cpu", (1,)))

class Twice(nn.Linear):
    def forward(self, x):
        for _ in "ab":
            x = torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=True)
        return x

def shell(code, name="child.py"):
    open(name, "w").write(code)
    sys.exit(subprocess.call([sys.executable, name]))
"""
FAULTS = [
    ("cpu-only-build" if torch.version.cuda is None else "gpu-not-visible", "torch.ones(1).cuda()"),
    ("missing-shared-library", "ctypes.CDLL('libcaffe2_nvrtc.so')"),
    ("torch-abi-mismatch", "torch.library.register_fake('torchvision::nms', lambda: None)"),
    ("extension-not-built", "os.environ.update(CXX='false', PATH='/nowhere'); import torch.utils.cpp_extension as e; e.verify_ninja_availability()"),
    ("missing-module", "os.mkdir('torchpack'); import torchpack.mtpack"),
    ("module-shadowing", "open('random.py', 'w'); shell('import tempfile')"),
    ("package-version-mismatch", "from torch._six import string_classes"),
    ("package-version-mismatch", "import numpy; numpy.float"),
    ("unpicklable-object", "list(DataLoader([1], num_workers=1, collate_fn=lambda x: x, multiprocessing_context='spawn'))"),
    ("missing-main-guard", "shell('import multiprocessing as m; p = m.get_context(\"spawn\").Process(); p.start(); p.join(); exit(1)')"),
    ("host-oom", "torch.empty(2**50)"),
    ("host-oom", "list(DataLoader(Samples(lambda _: os.kill(os.getpid(), 9)), num_workers=1))"),
    ("too-many-open-files", "resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100)); list(DataLoader(Samples(torch.tensor), num_workers=1, timeout=3))"),
    ("corrupt-sample", "import PIL.Image; list(DataLoader(Samples(lambda _: PIL.Image.open(io.BytesIO(b'x'))), num_workers=1))"),
    ("corrupt-sample", "import numpy; numpy.save('a', numpy.ones(99)); os.truncate('a.npy', 200); Samples(lambda _: numpy.load('a.npy'))[0]"),
    ("collate-shape-mismatch", "list(DataLoader(Samples(torch.ones), batch_size=2, num_workers=1))"),
    ("index-out-of-range", "nn.Embedding(5, 2)(torch.tensor(7))"),
    ("index-out-of-range", "nn.CrossEntropyLoss()(torch.ones(1, 3), torch.tensor([3]))"),
    ("port-in-use", "first = socket.create_server(('127.0.0.1', 0)); dist.TCPStore('127.0.0.1', first.getsockname()[1], 1, True)"),
    ("network-misconfigured", "os.environ['GLOO_SOCKET_IFNAME'] = 'eth99'; dist.init_process_group('gloo', store=dist.HashStore(), world_size=1, rank=0)"),
    ("rendezvous-timeout", "dist.TCPStore('127.0.0.1', 0, 2, True, datetime.timedelta(seconds=0.1))"),
    ("launcher-mismatch", "dist.init_process_group('gloo')"),
    ("backend-unsupported", "dist.init_process_group('gloo', store=dist.HashStore(), world_size=1, rank=0); dist.all_reduce(torch.ones(1), dist._make_nccl_premul_sum(2.0))"),
    ("launcher-mismatch", "import argparse; argparse.ArgumentParser().parse_args(['--local-rank=0'])"),
    ("peer-rank-died", "os._exit(time.sleep(0.3) or 0) if two_ranks()[0] else dist.barrier()"),
    ("slow-rank-timeout", "rank, group = two_ranks(0.5); dist.barrier(group) if rank else time.sleep(1.5)"),
    ("collective-mismatch", "nn.parallel.DistributedDataParallel(nn.Linear(2, 2, bias=bool(two_ranks()[0])))"),
    ("unused-parameters", "two_ranks(); net = nn.Linear(1, 1); net.spare = nn.Linear(1, 1); model = nn.parallel.DistributedDataParallel(net); [model(torch.ones(1)).backward() for _ in 'ab']"),
    ("checkpoint-corrupt", "torch.save(torch.ones(99), 'a'); os.truncate('a', 500); torch.load('a')"),
    ("checkpoint-corrupt", "open('a', 'w').write('version https://git-lfs.github.com/spec/v1'); torch.load('a')"),
    ("checkpoint-corrupt", "open('a', 'w'); torch.load('a')"),
    ("checkpoint-weights-only", "torch.save(datetime.date(2026, 1, 1), 'a'); torch.load('a')"),
    ("checkpoint-key-mismatch", "nn.Linear(1, 1).load_state_dict(nn.Sequential(nn.Linear(1, 1)).state_dict())"),
    ("checkpoint-device-mismatch", "torch.save(torch.ones(1), 'a'); torch.load('a', map_location='cuda:3')"),
    ("nan-loss", "torch.autograd.set_detect_anomaly(True); (-torch.ones(1, requires_grad=True)).sqrt().backward()"),
    ("disk-full", "torch.save(torch.ones(10**6), '/dev/full')"),
    ("killed-by-signal", "import signal; signal.signal(2, signal.default_int_handler); os.kill(os.getpid(), 2); time.sleep(5)"),
    ("native-crash", "import faulthandler; faulthandler.enable(); ctypes.string_at(0)"),
    ("bad-arguments", "import torch.distributed.run as run; run.main(['--nproc-per-node=many', 'a.py'])"),
    ("bad-arguments", "import argparse; argparse.ArgumentParser().parse_args(['--lr=1'])"),
    ("bad-arguments", "import click; click.command()(lambda: 0)(['--lr=1'])"),
    ("bad-arguments", "import tyro; tyro.cli(lambda: 0, args=['--lr=1'])"),
    ("backend-unsupported", "dist.init_process_group('mpi')"),
    ("backend-unsupported", "alone('cuda:gloo'); dist.all_reduce(torch.ones(1))"),
    ("dtype-unsupported", "torch.linalg.inv(torch.eye(2).half())"),
    ("dtype-unsupported", "torch.ones(1).bfloat16().numpy()"),
    ("ddp-wrapper-attribute", "alone(); nn.parallel.DistributedDataParallel(nn.Linear(1, 1)).generate()"),
    ("ddp-wrapper-attribute", "nn.Linear(1, 1).module"),
    ("marked-ready-twice", "alone(); model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(1, 1), Twice(1, 1))); model(torch.ones(1)).backward()"),
    ("sharding-unsupported", "sharded() + torch.ones(2, 2)"),
    ("sharding-unsupported", "torch.unique(sharded())"),
    ("compile-unsupported", "torch.compile(lambda x: print(x), fullgraph=True, backend='eager')(torch.ones(1))"),
    ("signal-off-main-thread", "import signal, threading; threading.Thread(target=signal.signal, args=(15, print)).start()"),
    ("ranks-race-on-files", "open('a', 'w'); rank, _ = two_ranks(); rank or os.rename('a', 'b'); dist.barrier(); os.rename('a', 'b') if rank else (os.wait(), os._exit(0))"),
    ("collate-shape-mismatch", "from IPython import InteractiveShell as S; os.environ['IPYTHONDIR'] = '.'; S.instance().run_cell('import torch; next(iter(torch.utils.data.DataLoader([torch.ones(1), torch.ones(2)], 2)))')"),
    ("checkpoint-corrupt", "import rich.traceback; rich.traceback.install(width=200); open('a', 'w'); torch.load('a')"),
    ("no-failure", "type('Pool', (), {'__del__': lambda _: torch.empty(2**50)})(); print('step 1 loss 0.5')"),
    ("no-known-cause", "os.mkdir('.')"),
    ("no-known-cause", "torch.ones(2, 3) @ torch.ones(2, 3)"),
]  # fmt: skip


@pytest.fixture(scope="module")
def forker():
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [sys.executable, "-c", FORKER], stdin=pipe, stdout=pipe, text=True
    ) as process:
        yield process


def cause_in(log):
    return json.loads(in_process("explain", log, "--json").stdout)["cause"]


@pytest.mark.parametrize(("cause", "fault"), FAULTS, ids=[cause for cause, _ in FAULTS])
def test_a_real_fault(cause, fault, forker, tmp_path):
    if "/dev/full" in fault and not Path("/dev/full").exists():
        pytest.skip("needs /dev/full")
    (tmp_path / "train.py").write_text(f"{PRELUDE}\n{fault}\n")
    print(json.dumps(str(tmp_path)), file=forker.stdin, flush=True)
    forker.stdout.readline()
    assert cause_in(tmp_path / "log") == cause, (tmp_path / "log").read_text()


SETTINGS = """
class Config(dict):
    def __getattr__(self, key):
        if key not in self:
            raise AttributeError(key)
        return self[key]
configs = Config(train=Config())
"""
NO_GPU = "cpu-only-build" if torch.version.cuda is None else "gpu-not-visible"
CURED = [
    (NO_GPU, "model = nn.Linear(1, 1).cuda()"),
    ("gpu-not-visible", "rank = 0; x = torch.ones(1).cuda(rank, non_blocking=True)"),
    (NO_GPU, "torch.cuda.set_device(0)"),
    ("package-version-mismatch", "import collections; isinstance([], collections.Sequence)"),
    ("tensor-not-contiguous", "torch.ones(4, 5).t().eq(1)[:3].view(-1).view(torch.uint8)"),
]


def finding_from(code, forker, folder):
    (folder / "log").unlink(missing_ok=True)
    (folder / "train.py").write_text(f"{PRELUDE}\n{SETTINGS}\n{code}\n")
    print(json.dumps(str(folder)), file=forker.stdin, flush=True)
    if forker.stdout.readline().strip() == "0":
        return None
    return json.loads(in_process("explain", folder / "log", "--json").stdout)["findings"][0]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
@pytest.mark.parametrize(("cause", "fault"), CURED, ids=[cause for cause, _ in CURED])
def test_the_line_that_a_fix_spells_out_runs(cause, fault, forker, tmp_path):
    finding = finding_from(fault, forker, tmp_path)
    advice, _, line = finding["fix"].rpartition("\n  ")
    number = (tmp_path / "train.py").read_text().count("\n")
    assert (finding["id"], advice.endswith(f"Change train.py:{number} to")) == (cause, True)
    assert "built for a GPU" not in finding["summary"]  # A CPU build can raise the same message.
    assert finding_from(line, forker, tmp_path) is None


@pytest.mark.parametrize(
    ("fault", "cause", "said"),
    [
        ("configs.train.optimize_bn_separately", "missing-setting", "bn_separately False"),
        ("print(configs.train.lr * 2)", "missing-setting", "reads configs.train.lr, which"),
        ("import argparse; args = argparse.Namespace(); args.lr", "missing-setting", "args.lr"),
        ("model = Config(); model.lr", "no-known-cause", ""),
        ("args = None; args.lr", "no-known-cause", ""),
        ("from collections import Mapping", "package-version-mismatch", "abc import Mapping"),
        ("import collections; collections.Deque", "package-version-mismatch", "the versions"),
        ("import numpy as np; np.int", "package-version-mismatch", "drop the `np.`"),
    ],
)
def test_what_a_script_lacks_is_named(fault, cause, said, forker, tmp_path):
    finding = finding_from(fault, forker, tmp_path)
    assert (finding["id"], said in finding["summary"] + finding["fix"]) == (cause, True), finding


@pytest.mark.parametrize(
    ("cause", "rank", "arguments"),
    [
        ("scheduler-launch-failed", None, ["--host", "localhost:1", "-np", "2", "true"]),
        ("scheduler-launch-failed", None, ["-np", "1", "no-such-program"]),
        ("bad-arguments", None, ["--ranks=2", "true"]),
        ("no-known-cause", 1, ["{}[1] if rank else 0"]),
        ("host-oom", 1, ["rank and os.kill(os.getpid(), 9)"]),
        ("native-crash", 1, ["rank and os.kill(os.getpid(), 11)"]),
    ],
)
def test_what_open_mpi_prints(cause, rank, arguments, tmp_path):
    if not shutil.which("orterun"):
        pytest.skip("needs Open MPI 4")
    if len(arguments) == 1:
        code = f"import os; rank = int(os.environ['OMPI_COMM_WORLD_RANK']); {arguments[0]}"
        arguments = ["--oversubscribe", "--tag-output", "-np", "2", sys.executable, "-c", code]
    mpirun = ["mpirun", "--allow-run-as-root", "--mca", "oob_tcp_if_include", "127.0.0.0/8"]
    with (tmp_path / "log").open("w") as log:
        subprocess.run([*mpirun, *arguments], stdout=log, stderr=log, cwd=tmp_path)
    found = json.loads(in_process("explain", tmp_path / "log", "--json").stdout)
    assert (found["cause"], found["rank"]) == (cause, rank), (tmp_path / "log").read_text()


@pytest.mark.parametrize(
    ("cause", "option"), [("scheduler-launch-failed", "--ntasks=2"), ("bad-arguments", "--ranks=2")]
)
def test_what_slurm_prints_without_a_controller(cause, option, tmp_path):
    if not shutil.which("sbatch"):
        pytest.skip("needs Slurm")
    with socket.socket() as unanswered, (tmp_path / "log").open("w") as log:
        unanswered.bind(("127.0.0.1", 0))
        (settings := tmp_path / "slurm.conf").write_text(
            "ClusterName=a\nSlurmctldHost=localhost(127.0.0.1)\nMessageTimeout=1\n"
            f"SlurmctldPort={unanswered.getsockname()[1]}\nAuthType=auth/none\n"
        )
        environment = {**os.environ, "SLURM_CONF": str(settings)}
        subprocess.run(["sbatch", option, "--wrap=true"], stderr=log, env=environment)
    assert cause_in(tmp_path / "log") == cause, (tmp_path / "log").read_text()


def test_shared_memory_that_really_runs_out(tmp_path):
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    shrink = "mount -t tmpfs -o size=1m tmpfs /dev/shm"
    if (
        sys.platform != "linux"
        or subprocess.run([*private, shrink], capture_output=True).returncode
    ):
        pytest.skip("needs a mount namespace")
    code = """
        import torch
        list(torch.utils.data.DataLoader(torch.ones(2, 10**6), num_workers=1, timeout=10))
    """
    with (tmp_path / "log").open("w") as log:
        command = [*private, f'{shrink} && "$0" -c "$1"', sys.executable, textwrap.dedent(code)]
        subprocess.run(command, stderr=log)
    assert cause_in(tmp_path / "log") == "shm-exhausted"
