"""Kernels that cannot be trusted are not used."""

import sys

import pytest
import torch

import thinwire
from support.back_ends import DEVICE
from support.commands import run
from thinwire import kernels
from thinwire.kernels import gpu, kernels_for
from thinwire.kernels.gpu import blocks, halves, measures, picks, sampled, sparse
from thinwire.kernels.gpu.launching import Kernel

HERE = torch.device(DEVICE)


@pytest.fixture
def unforced(monkeypatch):
    monkeypatch.delenv("THINWIRE_KERNELS")
    monkeypatch.setitem(kernels._FASTEST, DEVICE, "triton")


def test_sound_kernels_are_used_and_their_trial_leaves_no_trace(unforced):
    before = torch.get_rng_state()
    torch.set_default_dtype(torch.float64)
    try:
        assert kernels_for(HERE) is gpu
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("module", "name", "codec"),
    [
        (halves, "encode_halves", "fp16"),
        (halves, "decode_halves", "fp16"),
        (blocks, "encode", "int8"),
        (blocks, "decode", "int8"),
        (sparse, "_send", "top-k"),
        (sparse, "decode", "top-k"),
        (halves, "absorb", "feedback"),
        (picks, "encode", "thin"),
        (picks, "add", "thin"),
        (picks, "settle", "thin"),
        (measures, "_sum_tiles", "measuring"),
        (measures, "_add_shares", "measuring"),
        (sampled, "encode", "lockstep"),
        (sampled, "add", "lockstep"),
    ],
    ids=lambda each: getattr(each, "__name__", each).rpartition(".")[2],
)
def test_a_kernel_that_leaves_a_tile_out_is_caught(module, name, codec, monkeypatch, unforced):
    kernel = getattr(module, name)
    monkeypatch.setattr(kernel, "launch", lambda n, *rest: Kernel.launch(kernel, n - 1, *rest))
    with pytest.warns(thinwire.ThinwireWarning, match=f"for {codec} disagree") as warnings:
        assert [kernels_for(HERE).NAME for _ in range(2)] == ["reference"] * 2
    assert len(warnings) == 1


def test_a_failure_to_compile_warns_or_when_forced_raises(monkeypatch, unforced):
    def launch(*_):
        raise ValueError("at 3:4:\n    total += 1\n    ^") from OSError("no C compiler")

    monkeypatch.setattr(Kernel, "launch", launch)
    with pytest.warns(thinwire.ThinwireWarning, match=r"\(OSError: no C compiler\).*reference"):
        assert kernels_for(HERE).NAME == "reference"
    monkeypatch.setenv("THINWIRE_KERNELS", "triton")
    with pytest.raises(thinwire.ThinwireError, match="=triton, but Triton failed to load"):
        kernels_for(HERE)


@pytest.mark.parametrize(
    ("interpret", "device", "message"),
    [("0", "cpu", "also set TRITON_INTERPRET=1"), ("1", "cuda", "runs only CPU tensors")],
)
def test_the_interpreter_goes_with_the_cpu(interpret, device, message):
    code = f"import torch, thinwire.kernels as k; k.kernels_for(torch.device({device!r}))"
    assert message in run(sys.executable, "-c", code, status=1, TRITON_INTERPRET=interpret).stderr
