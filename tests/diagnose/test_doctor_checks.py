"""Each check, judged from fixture trees."""

import dataclasses
import shutil
import subprocess
from pathlib import Path

import pytest

from support import trees
from support.trees import CPU, CUDA_13, ROCM, gpu, installed, write
from thinwire.diagnose.doctor.examination import run_checks
from thinwire.diagnose.doctor.hardware_checks import check_architectures, visible_count
from thinwire.diagnose.doctor.machine import oom_kills
from thinwire.diagnose.doctor.project import examine_project
from thinwire.diagnose.finding import Diagnosis
from thinwire.diagnose.render import render

pytestmark = pytest.mark.usefixtures("workdir")

CUDA_9 = "__version__ = '0.4.1'\ncuda = '9.2.148'"
CUDA_12 = "__version__ = '2.8.0+cu128'\ncuda = '12.8'"
WSL = {"proc/version": "Linux version 5.15.167.4-microsoft-standard-WSL2"}
NAT = {"proc/net/route": "Iface\tDestination\tGateway\neth0\t00000000\t01901CAC\t0003\n"}


def check(files=None, *, facts=None, project=None, python=None, **environment):
    found = None
    if project:
        write("project", project)
        found = examine_project(Path("project/train.py"))
        environment["imports"] = found.imported_names | found.local_names
    examined = trees.environment("env", **environment)
    examined = dataclasses.replace(examined, version=python or examined.version)
    diagnosis = Diagnosis.of(
        run_checks(trees.machine("root", files, **facts or {}), examined, {}, found)
    )
    return diagnosis, " ".join(render(diagnosis).split())


@pytest.mark.parametrize(
    ("files", "torch", "cause", "words"),
    [
        ({}, CPU, "no-failure", "has no GPU"),
        (gpu("intel"), CUDA_13, "no-failure", "Intel graphics"),
        (gpu("nvidia", "580.65.06", "9.0"), CUDA_13, "no-failure", "driver 580.65.6"),
        (gpu("nvidia", "535.183.01", "8.9"), CUDA_12, "no-failure", "CUDA 12.8"),
        (gpu("nvidia", "418.39"), CUDA_9, "no-failure", "CUDA 9.2"),  # Suspected in story 5.
        (gpu("amd") | {"dev/kfd": ""}, ROCM, "no-failure", "AMD graphics"),
        (
            gpu("intel"),
            ROCM,
            "wrong-gpu-vendor-build",
            "torch --index-url https://download.pytorch.org/whl/cpu",
        ),
        (gpu("nvidia", "550.54", "8.6"), ROCM, "wrong-gpu-vendor-build", "whl/cu126"),
        (gpu("amd") | {"dev/kfd": ""}, CUDA_13, "wrong-gpu-vendor-build", "whl/rocm"),
        (gpu("amd"), ROCM, "gpu-not-visible", "/dev/kfd is missing"),
        (gpu("nvidia", "580.65", "12.0"), CPU, "cpu-only-build", "whl/cu130"),
        (gpu("nvidia"), CUDA_13, "gpu-not-visible", "no NVIDIA driver is loaded"),
        (gpu("nvidia", "570.86", "12.0"), CUDA_13, "driver-too-old", "whl/cu128"),
        (gpu("nvidia", "470.57"), CUDA_12, "driver-too-old", "needs driver 525 or later"),
        (gpu("nvidia", "580.65", "6.1"), CUDA_13, "gpu-arch-unsupported", "whl/cu126"),
        (gpu("nvidia", "535.10", "8.6"), CUDA_9, "gpu-arch-unsupported", "capability 8.6"),
        (WSL, CUDA_13, "no-failure", "install its driver in Windows"),
        (WSL | NAT, CPU, "no-failure", "networkingMode=mirrored"),
        (
            {"proc/self/cgroup": "0::/pod/a\n", "sys/fs/cgroup/pod/memory.max": "536870912\n"},
            CPU,
            "host-oom",
            "537 MB",
        ),
        ({}, None, "missing-module", "pip install torch --index-url"),
    ],
)
def test_builds_against_machines(files, torch, cause, words):
    diagnosis, shown = check(files, torch=torch)
    assert diagnosis.cause == cause
    assert words in shown


@pytest.mark.parametrize(
    ("facts", "cause", "words"),
    [
        ({"variables": {"CUDA_VISIBLE_DEVICES": "0"}}, "gpu-not-visible", "there is none to use"),
        ({"variables": {"CUDA_VISIBLE_DEVICES": ""}}, "no-failure", ""),
        (
            {"variables": {"CUDA_VISIBLE_DEVICES": "3"}, "nvidia_devices": 1},
            "gpu-not-visible",
            "hides every GPU",
        ),
        ({"vendors": frozenset({"apple"})}, "no-failure", "Apple graphics"),
        ({"shared_memory": 2**26}, "shm-exhausted", "--shm-size"),
        ({"open_files": 256}, "too-many-open-files", "ulimit -n"),
        ({"disk": {"/data": 10**6}}, "disk-full", "/data has 1 MB free"),
        (
            {"host_resolves": False, "host_name": "a; b"},
            "network-misconfigured",
            "echo '127.0.1.1 a; b' |",
        ),
    ],
)
def test_variables_and_limits(facts, cause, words):
    diagnosis, shown = check(facts=facts)
    assert diagnosis.cause == cause
    assert words in shown


def test_visibility_lists_and_architecture_lists():
    counts = {"2,1": 2, "0,2,-1,1": 2, "3": 0, "0,0": 0, "1gpu2,2x": 2, "GPU-8932f937": 1, "-1": 0}
    assert {value: visible_count(value, 3) for value in counts} == counts
    compiled = ["sm_75", "sm_86", "sm_100"]
    supported = {
        each: not list(check_architectures([each], compiled, ""))
        for each in [(8, 0), (8, 9), (9, 0), (12, 0)]
    }
    assert supported == {(8, 0): False, (8, 9): True, (9, 0): False, (12, 0): False}
    assert not list(check_architectures([(12, 0)], ["compute_90"], ""))


def test_the_kernels_count_of_kills():
    write(".", {"proc/self/cgroup": "4:memory:/job\n", "proc/vmstat": "oom_kill 9\n"})
    assert oom_kills(Path()) == 9
    write(".", {"sys/fs/cgroup/memory/job/memory.oom_control": "oom_kill_disable 0\noom_kill 2\n"})
    assert oom_kills(Path()) == 2


def vision(version, needs):
    files = {"torchvision/__init__.py": "", "torchvision/version.py": f"__version__ = '{version}'"}
    return files | installed("torchvision", version.partition("+")[0], needs)


@pytest.mark.parametrize(
    ("environment", "cause", "words"),
    [
        ({"packages": vision("0.29.1+cpu", "torch (>=2.13.0)")}, "no-failure", ""),
        (
            {"packages": vision("0.24.0+cpu", "torch==2.9.0")},
            "torch-abi-mismatch",
            "install torch torchvision",
        ),
        (
            {"packages": vision("0.28.0+cu130", "torch==2.13.*")},
            "torch-abi-mismatch",
            "built for CUDA 13.0",
        ),
        (
            {"packages": installed("torch_scatter", "2.1.2+pt24cpu")},
            "torch-abi-mismatch",
            "2.1.2+pt24cpu",
        ),
        (
            {"packages": installed("lightning", "1.9", "torch<2.0,>=1.10")},
            "package-version-mismatch",
            "needs torch <2.0",
        ),
        (
            {"packages": installed("torch", "2.13.0"), "conda": ["pytorch-1.13.1-py3.10_cpu_0"]},
            "package-version-mismatch",
            "more than one torch",
        ),
        (
            {"torch": CPU.replace("2.13", "2.2"), "packages": installed("numpy", "2.0.1")},
            "numpy-abi-mismatch",
            "'numpy<2'",
        ),
        (
            {
                "packages": {
                    "horovod/__init__.py": "",
                    "horovod/torch/mpi_lib_v2.cpython-311.so": "",
                }
            },
            "no-failure",
            "",
        ),
    ],
)
def test_packages(environment, cause, words):
    diagnosis, shown = check(**environment)
    assert diagnosis.cause == cause
    assert words in shown


def test_story_1_conda_packages_for_two_cudas_in_an_environment_too_old_to_repair():
    torch, conda = "__version__ = '0.4.0'\ncuda = '9.1.85'", ["magma-cuda80-2.2.0-hcf5ee6c_4"]
    diagnosis, shown = check(gpu("nvidia", "390.48"), torch=torch, conda=conda, python=(3, 6, 5))
    assert diagnosis.cause == "package-version-mismatch"
    assert "magma-cuda80 2.2.0 hcf5ee6c_4 is for CUDA 8.0" in shown
    assert "conda create -y -n fresh" in shown


@pytest.mark.skipif(not (shutil.which("cc") and shutil.which("ldd")), reason="needs cc and ldd")
def test_story_3_a_library_that_the_loader_really_cannot_find(workdir):
    python = trees.python_with(
        "env", {"torch/__init__.py": "", "torch/version.py": CPU, "torch/lib/a.c": "int a;"}
    )
    build = (
        "cc -shared a.c -o libcaffe2_nvrtc.so && cc -shared a.c -Wl,--no-as-needed -L. "
        "-lcaffe2_nvrtc -o libtorch_cuda.so"
    )
    folder = next(Path("env").rglob("torch/lib"))
    subprocess.run(build, shell=True, cwd=folder, check=True)
    assert not trees.examine_environment(python, [], 60).unresolved  # Torch loads its own by path.
    (folder / "libcaffe2_nvrtc.so").unlink()
    (finding,) = run_checks(trees.machine("root"), trees.examine_environment(python, [], 60), {})
    assert finding.id == "missing-shared-library"
    assert finding.evidence[0].endswith("libtorch_cuda.so needs libcaffe2_nvrtc.so")


def test_story_4_both_faults_at_once(workdir):
    (workdir / "project/torchpack").mkdir(parents=True)
    project = {
        "train.py": (
            "import horovod.torch as hvd\nfrom torchpack.mtpack.utils.config import Config\n"
            "open('ran', 'w')"
        ),
        ".gitmodules": '[submodule "torchpack"]\n\tpath = torchpack\n',
    }
    horovod = {"horovod/__init__.py": "", "horovod/torch/__init__.py": ""} | installed(
        "horovod", "0.19.4"
    )
    diagnosis, shown = check(project=project, packages=horovod)
    assert [finding.id for finding in diagnosis.findings] == [
        "extension-not-built",
        "missing-module",
    ]
    assert "HOROVOD_WITH_PYTORCH=1" in shown
    assert "the module torchpack.mtpack is missing" in shown
    assert "git -C project submodule update --init --recursive" in shown
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("source", "packages", "helps"),
    [
        ("import horovod.torch as hvd", {}, True),
        ("from grace_dl.dist.helper import grace_from_params", {}, True),
        (
            "import horovod.torch",
            {"horovod/__init__.py": "", "horovod/torch/__init__.py": ""},
            True,
        ),
        ("import horovod.tensorflow as hvd", {}, False),
        ("import horovod.keras", {"horovod/__init__.py": "", "horovod/keras.py": ""}, False),
        ("import detectron2", {"detectron2/__init__.py": ""}, False),
    ],
)
def test_compat_is_suggested_only_where_it_helps(source, packages, helps):
    diagnosis, shown = check(project={"train.py": source}, packages=packages)
    assert diagnosis.cause in ("missing-module", "extension-not-built")
    assert ("--compat" in shown) == helps


HEALTHY = """
    import os.path, torch, helpers.io
    from helpers import io, anything
    try:
        import apex
    except ImportError:
        pass
    def main():
        import only_sometimes
        torch.multiprocessing.spawn(print)
    loader = torch.utils.data.DataLoader([], num_workers=2)
    later = lambda: Pool(2)
    if __name__ == "__main__":
        main()
"""


@pytest.mark.parametrize(
    ("project", "cause", "words"),
    [
        (
            {
                "train.py": HEALTHY,
                "helpers/io.py": "from . import x",
                "requirements.txt": "torch  # +rocm",
            },
            "no-failure",
            "",
        ),
        (
            {"train.py": "import data", "data.py": "\ufeff\r\nimport cv2\r\n"},
            "missing-module",
            "data.py:2: import cv2 try:",
        ),
        ({"train.py": "import cv2"}, "missing-module", "pip install opencv-python-headless"),
        (
            {"train.py": "import torch", "random.py": ""},
            "module-shadowing",
            "mv project/random.py project/my_random.py",
        ),
        (
            {"train.py": "import torch", "torch.py": ""},
            "module-shadowing",
            "finds project/torch.py",
        ),
        (
            {"train.py": "def main():\n  mp.spawn(work)\nmain()"},
            "missing-main-guard",
            "error[missing-main-guard]",
        ),
        ({"train.py": "DataLoader(data, num_workers=4)"}, "missing-main-guard", "works under fork"),
        (
            {"train.py": "sys.path[:0] = ['a']\nimport b"},
            "missing-module",
            "warning[missing-module]",
        ),
        ({"train.py": f"import {'a' * 300}\nif 1{'+1' * 900}: pass"}, "missing-module", "aaa"),
        ({"train.py": "print 'old'"}, "no-known-cause", "train.py:1"),
        (
            {"train.py": "", "requirements.txt": "numpy\ntorch==1.8.1+rocm4.0.1"},
            "wrong-gpu-vendor-build",
            "requirements.txt:2",
        ),
        ({"train.py": "", "requirements-rocm.txt": "torch==1.8.1+rocm4.0.1"}, "no-failure", ""),
    ],
)
def test_scripts(project, cause, words):
    diagnosis, shown = check(gpu("intel"), project=project)
    assert diagnosis.cause == cause
    assert words in shown
