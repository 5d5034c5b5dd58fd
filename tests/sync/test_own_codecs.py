"""Users' own codecs, and the contract that they can be checked against."""

import copy
import itertools
import math
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import thinwire
from support.commands import ROOT, in_process, script
from support.commands import thinwire as command
from support.models import Probe, Run, assert_same_bits, from_every_rank, mlp, noise
from support.own_codecs import CoinFlips, Peaks
from support.ranks import on_ranks
from thinwire.codecs.messages import from_bytes, to_bytes
from thinwire.methods import Custom
from thinwire.sync.methods.spec import parse_method
from thinwire.testing import check_codec


def test_specs_and_objects_are_the_same_thing():
    spec = "support.own_codecs:Peaks:share=0.25,memory=none"
    assert parse_method(spec) == Custom(codec=Peaks(0.25), memory="none")
    assert str(parse_method(spec)) == spec
    assert str(parse_method(CoinFlips())) == "support.own_codecs:CoinFlips"
    with pytest.raises(thinwire.UsageError, match=r"an instance of thinwire\.Codec"):
        parse_method(Peaks)


@on_ranks(3)
def test_the_result_is_the_mean_of_what_each_rank_decodes():
    size, codec = (6, 5, 3, 3), Peaks(0.7)
    run = Run(Probe(size).to(memory_format=torch.channels_last), codec)
    own = codec.decode(codec.encode(noise(size)), torch.Size(size))
    assert_close(run.exchange([noise(size)])[0], from_every_rank(own).mean(0))
    assert torch.equal(run.state["residual/weights.0"], noise(size) - own)


@on_ranks(3)
def test_decoding_draws_what_the_sender_drew_and_leaves_the_scripts_numbers_alone():
    run, before = Run(Probe((3000,)), CoinFlips()), torch.get_rng_state()
    grad = torch.arange(1.0, 3001)
    senders = 1.5 * run.exchange([grad])[0] / grad
    assert_close(senders, senders.round())
    assert senders.round().long().bincount().tolist() == pytest.approx([375, 1125, 1125, 375], 0.2)
    assert torch.equal(torch.get_rng_state(), before)
    assert run.state == {}


@on_ranks(2)
def test_state_passes_between_an_object_and_a_spec_but_not_to_another_class():
    first, second = Run(mlp(), Peaks()).train(2), Run(mlp(), "support.own_codecs:Peaks:share=0.6")
    state = copy.deepcopy(first.wire.state_dict())
    second.wire.load_state_dict(state | {"method": "__main__:Peaks:share=0.5"})
    assert_same_bits(second.state["residual/0.weight"], first.state["residual/0.weight"])
    with pytest.raises(thinwire.UsageError, match="the state is from"):
        Run(mlp(), Custom(codec=CoinFlips(), memory="residual")).wire.load_state_dict(state)


@on_ranks(2)
def test_ranks_that_disagree_on_a_codecs_settings():
    with pytest.raises(thinwire.UsageError, match=r"rank 1: support\.own_codecs:Peaks:share=0\.5"):
        Run(mlp(), Peaks(torch.distributed.get_rank() / 2))


def test_any_tensors_survive_as_bytes():
    tensors = [
        torch.tensor(3.5, dtype=torch.float64),
        torch.zeros(0, 4),
        torch.tensor([True, False, True]),
        torch.arange(6, dtype=torch.int16).view(2, 3).T,
        torch.ones(1, dtype=torch.bfloat16, requires_grad=True).expand(5),
        torch.arange(9)[::9],
    ]
    message = to_bytes(tensors, torch.device("cpu"), "encode()")
    assert_close(from_bytes(torch.cat([message, message.new_zeros(12)])), tensors, atol=0, rtol=0)


class Identity(thinwire.Codec):
    def encode(self, grad):
        return (grad,)

    def decode(self, message, shape):
        return message[0]


def flawed(**members):
    return type("Flawed", (Identity,), members)()


def remember_shape(self, grad):
    self.shape = grad.shape
    return (grad.flatten(),)


def share_scale(self, grad):
    shared["scale"] = grad.abs().max().clamp(min=1e-30)
    return (grad / shared["scale"],)


calls, shared = itertools.count(), {}


@pytest.mark.parametrize(
    ("codec", "message"),
    [
        (flawed(encode=lambda _, g: g), "must return a tuple of tensors, not a Tensor"),
        (flawed(encode=lambda _, g: (g, 3)), "returned a int; only tensors can be sent"),
        (flawed(encode=lambda _, g: (g.flatten().to_sparse(),)), "torch.sparse_coo"),
        (flawed(encode=lambda _, g: (g.flatten(),)), r"must return a tensor of shape \[\]"),
        (flawed(encode=lambda _, g: (g, g[0])), r"shape \[\] that is Gaussian: encoding fails"),
        (flawed(encode=lambda _, g: (g / g.norm() * g.norm(),)), "all zero: it decodes to inf or"),
        (flawed(encode=lambda _, g: (g, torch.tensor(next(calls)))), "resume would not be exact"),
        (flawed(decode=lambda _, m, s: m[0] + next(calls)), "decode one message differently"),
        *[
            (flawed(encode=lambda _, g, sent=sent: (sent(g),)), "would grow without bound")
            for sent in (lambda g: 2.5 * g, lambda g: -0.01 * g, torch.zeros_like, torch.relu)
        ],
        (
            flawed(encode=share_scale, decode=lambda _, m, s: m[0] * shared["scale"]),
            "decode one message differently",
        ),
        (flawed(encode=lambda _, g: (g.sign(),), unbiased=True), "claims to be unbiased"),
        (
            flawed(encode=remember_shape, decode=lambda self, m, _: m[0].view(self.shape)),
            "decoding on another rank, which has only the message, fails",
        ),
    ],
)
def test_the_contract_catches(codec, message):
    with pytest.raises(thinwire.ThinwireError, match=message):
        check_codec(codec)


def test_sound_codecs_pass_and_are_measured():
    assert check_codec(Identity()).error == 0
    found = check_codec(CoinFlips())
    assert (found.bits, found.error) == pytest.approx((16, 1), rel=0.02)
    assert (
        "keeps the contract" in in_process("methods", "--check", "support.own_codecs:Peaks").stdout
    )
    assert "not a codec alone" in in_process("methods", "--check", "powersgd", status=2).stderr


@on_ranks(2)
def test_a_codecs_nan_shows_in_its_step_alone():
    run = Run(Probe((5,)), flawed(encode=lambda _, g: (g / g.norm() * g.norm(),)))
    assert math.isnan(run.exchange([torch.zeros(5)])[0][0])
    assert_close(run.exchange([torch.ones(5)])[0], torch.ones(5))


def test_an_unedited_script_that_leaves_the_codecs_folder(workdir):
    Path("mine.py").write_text((ROOT / "tests/support/own_codecs.py").read_text())
    Path("scripts").mkdir()
    source = "import os; os.chdir('/')\n" + (ROOT / "examples/ddp.py").read_text()
    train = script(source.replace("range(300)", "range(5)"), "scripts/train.py")
    shown = command("run", "-n", 2, "--compress", "mine:Peaks:share=0.9;*.bias=dense", train).stderr
    assert "with *.bias=dense;*=mine:Peaks:share=0.9" in shown
    assert "5 steps sent" in shown
