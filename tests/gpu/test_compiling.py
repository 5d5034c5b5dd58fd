"""Every kernel becomes machine code for real GPUs."""

import json
import sys

import pytest

from support.commands import ROOT, run
from thinwire.kernels.gpu import blocks, halves, measures, picks, sampled, sparse
from thinwire.kernels.gpu.launching import Kernel

KERNELS = {
    f"{module.__name__.rpartition('.')[2]}.{name}"
    for module in (blocks, halves, measures, picks, sampled, sparse)
    for name, value in vars(module).items()
    if isinstance(value, Kernel)
}


@pytest.mark.parametrize("architecture", [80, 90])
def test_ahead_of_time(architecture, tmp_path):
    command = [sys.executable, ROOT / "tests/support/ahead_of_time.py", architecture]
    compiled = json.loads(run(*command, TRITON_INTERPRET="0", TRITON_CACHE_DIR=tmp_path).stdout)
    assert compiled.keys() == KERNELS, "the trial on first use must reach every kernel"
    for name, variants in compiled.items():
        assert len(variants) == 1, f"{name} would be compiled again in the hook"
        [code] = variants
        assert not code["spilled"], name
        assert code["registers"] <= 128, f"{name} leaves room for one program on a multiprocessor"
        on_floats = [each for each in code["instructions"] if ".f32" in each]
        inexact = ("atom.", "red.", "fma.", ".approx", ".full", ".ftz")
        assert not [each for each in on_floats if any(word in each for word in inexact)], name
    # A thread has 16 entries of each tensor in a whole tile, and moves four at once.
    for name, read, written in (("blocks.encode", 2, 1), ("sparse._feed", 3, 3)):
        counts = compiled[name][0]["instructions"]
        assert (counts["ld.global.v4.b32"], counts["st.global.v4.b32"]) == (4 * read, 4 * written)
