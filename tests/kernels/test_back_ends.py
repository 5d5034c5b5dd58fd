import subprocess
import sys

import pytest
import torch

import thinwire
from thinwire.kernels import kernels_for
from thinwire.kernels.cpu import quantise, sparse

CPU = torch.device("cpu")


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)


def test_numba_is_the_default_on_the_cpu_alone():
    assert kernels_for(CPU).NAME == "numba"
    assert kernels_for(torch.device("meta")).NAME == "reference"


def test_the_environment_forces_a_back_end(monkeypatch):
    monkeypatch.setenv("THINWIRE_KERNELS", "reference")
    assert kernels_for(CPU).NAME == "reference"
    monkeypatch.setenv("THINWIRE_KERNELS", "numba")
    with pytest.raises(thinwire.UsageError, match="needs CPU tensors"):
        kernels_for(torch.device("cuda"))
    monkeypatch.setenv("THINWIRE_KERNELS", "cuda")
    with pytest.raises(thinwire.UsageError, match="choose from: numba, reference, triton"):
        kernels_for(CPU)


@pytest.mark.parametrize(("name", "device"), [("numba", "cpu"), ("triton", "cuda")])
def test_a_missing_compiler_warns_once_and_falls_back(name, device):
    done = python(
        f"import sys, torch; sys.modules[{name!r}] = None\n"
        "from thinwire.kernels import kernels_for\n"
        f"print([kernels_for(torch.device({device!r})).NAME for _ in range(2)])"
    )
    assert done.stdout.strip() == "['reference', 'reference']"
    assert done.stderr.count(f"{name.title()} failed to load") == 1


def test_kernels_release_the_gil():
    entry_points = [sparse.encode, sparse.decode, quantise.accumulate]
    entry_points += [value for name, value in vars(quantise).items() if "code_" in name]
    assert len(entry_points) == 9
    assert all(kernel.targetoptions["nogil"] for kernel in entry_points)


def test_a_second_process_loads_kernels_from_disk():
    code = (
        "import numpy as np; from thinwire.kernels.cpu.quantise import accumulate\n"
        "accumulate(*np.ones((2, 5), np.float32), np.float32(1))\n"
        "print(len(accumulate.stats.cache_hits), len(accumulate.stats.cache_misses))"
    )
    python(code)
    assert python(code).stdout.split() == ["1", "0"]
