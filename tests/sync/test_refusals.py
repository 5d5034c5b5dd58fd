"""A wrong call gets one clear error, on every rank, and never a hang."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import thinwire
from support.models import NAMES, Run, assert_ranks_agree, mlp
from support.ranks import on_ranks, shorten_timeout
from thinwire.comm import agreement
from thinwire.sync.frontends.limits import require_supported_parameters
from thinwire.sync.methods.spec import parse_method

CHOICES = "choose from: " + ", ".join(NAMES)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (None, f"not None; {CHOICES}"),
        ("", f"unknown method ''; {CHOICES}"),
        ("thick", f"unknown method 'thick'; {CHOICES}"),
        (thinwire.methods.DGC, "an instance from thinwire.methods"),
        ("dgc:ratio=0.1", "unknown option 'ratio'; choose from: density, warmup_steps, clip, mask"),
        ("dense:density=0.1", "it takes no options"),
        ("int8:density=0.1", "unknown option 'density'; choose from: memory, beta, gamma, exch"),
        ("int8:memory=dgc", "memory must be residual or none"),
        ("qsgd:block=100", "a multiple of 64, or 0"),
        ("qsgd:levels=0", "a whole number from 1 to 32767"),
        ("threshold:threshold=0", "a number from 1e-25"),
        ("signum:momentum=1", r"in \[0, 1\)"),
        *[(f"{name}:exchange=allreduce", "cannot be all-reduced") for name in ("topk", "signsgd")],
        ("topk:scope=global,exchange=alltoall", "the scope cannot be global"),
        ("thin:density=0.001", "from 1/64 to 1"),
        ("diloco:bits=3", "32, 16, 8 or 4"),
        ("onebit:exchange=alltoall,memory=none", "no memory would catch that bias"),
        ("randomk:exchange=alltoall", "use allreduce"),
        ("threshold:exchange=alltoall", "use allgather"),
        ("dgc:exchange=allreduce", "allgather, broadcast or alltoall"),
        ("signum:memory=residual", "a vote has no scale"),
        ("qsgd:beta=0.5", "need memory=residual"),
        ("topk,density=0.1", "named 'topk,density'; options are written NAME:KEY=VALUE"),
        ("int4;int8", "two methods are given for all other parameters"),
        ("a=int4;a=int8", "two methods are given for 'a'"),
        ("int4;*.bias=int5", "unknown method 'int5'"),
        ("int4;*.bias=", "unknown method ''"),
        (";", "methods by name look like"),
        ({3: "int4"}, "methods by name look like"),
        ("nowhere:Codec", "cannot load the codec nowhere:Codec: ModuleNotFoundError"),
        ("math:pi", "not a subclass of thinwire.Codec"),
        ("thinwire:Codec", "abstract"),
        ("support.own_codecs:Peaks:shear=1", r"Peaks\(shear=1\) fails with TypeError"),
        ("support.own_codecs:Peaks:exchange=allreduce", "cannot be all-reduced"),
        ("dgc:0.1", "expected key=value"),
        ("dgc:density=0.1,density=0.2", "given twice"),
        *[(f"topk:density={bad}", r"in \(0, 1\]") for bad in (0, 1.5, -1, "nan", "1%", "")],
        ("dgc:clip=inf", "above 0"),
        ("dgc:masking=maybe", "true or false"),
        ("dgc:warmup_steps=1.5", "whole number"),
        ("powersgd:rank=0", "1 or more"),
    ],
)
def test_bad_specs(spec, message):
    with pytest.raises(thinwire.UsageError, match=message):
        parse_method(spec)


def test_objects_and_specs_are_the_same_thing():
    method = thinwire.methods.DGC(density=0.01, clip=1, masking=False)
    assert parse_method(" dgc: clip = 1, density=1e-2,masking=False") == method
    assert str(method) == "dgc:density=0.01,warmup_steps=0,clip=1.0,masking=false"
    assert all(str(parse_method(str(parse_method(name)))).startswith(name) for name in NAMES)
    with pytest.raises(thinwire.UsageError, match="rank must be"):
        thinwire.methods.PowerSGD(rank=True)
    with pytest.raises(thinwire.UsageError, match="unknown option 'ratio'; choose from: density"):
        thinwire.methods.TopK(ratio=0.1)


def test_no_module_or_no_process_group():
    with pytest.raises(thinwire.UsageError, match=r"takes a torch\.nn\.Module, not a generator"):
        thinwire.compress(mlp().parameters(), "int8")
    with pytest.raises(thinwire.UsageError, match=r"needs a process group. Call `thinwire.init"):
        thinwire.compress(mlp(), "int8")


def test_tensors_past_the_limit_or_complex():
    require_supported_parameters(nn.Linear(2**31 - 1, 1, device="meta"))
    with pytest.raises(thinwire.UsageError, match="weight has 2,147,483,648 entries"):
        require_supported_parameters(nn.Linear(2**16, 2**15, device="meta"))
    with pytest.raises(thinwire.UsageError, match="weight is complex"):
        require_supported_parameters(nn.Linear(2, 2, dtype=torch.complex64))


@on_ranks(3)
def test_ranks_that_disagree_all_hear_who_and_can_try_again():
    run = Run(mlp(), None)
    expected = "ranks 0, 2: topk:density=0.01\n  rank 1: topk:density=0.1"
    with pytest.raises(thinwire.UsageError, match=expected):
        thinwire.compress(run.model, "topk:density=0.1" if dist.get_rank() == 1 else "topk")
    thinwire.compress(run.model, "topk:density=1e-2" if dist.get_rank() == 1 else "topk")
    assert_ranks_agree(run.train(2).weights)


@on_ranks(3)
def test_one_ranks_bad_spec_stops_them_all():
    model = DistributedDataParallel(mlp())
    with pytest.raises(thinwire.UsageError, match="unknown method 'int5'; choose from"):
        thinwire.compress(model, "int5" if dist.get_rank() == 2 else "int4")


@on_ranks(2)
def test_a_rank_that_never_calls_compress_is_named_once_the_groups_timeout_has_passed():
    model = DistributedDataParallel(mlp(), process_group=dist.new_group())
    if dist.get_rank() == 0:
        shorten_timeout(model.process_group, 0.2)
        with pytest.raises(
            thinwire.UsageError, match=r"rank 1 gave no answer .* timeout of 0\.2 s"
        ):
            thinwire.compress(model, "int4")


@on_ranks(2)
def test_a_rank_that_is_late_is_named_and_waited_for():
    run, said = Run(mlp(), None), mock.Mock()
    store = dist.PrefixStore("late", dist.group.WORLD.get_group_store())
    said.side_effect = lambda _: store.set("named", "yes")
    with mock.patch.multiple(agreement, _SECONDS_BEFORE_SAYING=0.05, say=said):
        if dist.get_rank() == 1:
            store.wait(["named"])
        thinwire.compress(run.model, "int4")
    if dist.get_rank() == 0:
        assert "waiting for rank 1 to agree on the compression method" in said.call_args.args[0]
    assert_ranks_agree(run.train(2).weights)


@pytest.mark.parametrize("spec", ["dgc:warmup_steps=5", "randomk", "int4;*.bias=randomk"])
@on_ranks(2)
def test_ranks_at_different_steps_of_a_method_that_follows_them(spec):
    earlier, run = Run(mlp(), spec).train(3), Run(mlp(), spec)
    if dist.get_rank() == 0:
        run.wire.load_state_dict(earlier.wire.state_dict())
    with pytest.raises(thinwire.UsageError, match="rank 0: at step 3\n  rank 1: at step 0"):
        run.train(1)


@on_ranks(2)
def test_a_second_hook_and_wrong_arguments():
    hooked, compressed = DistributedDataParallel(mlp()), Run(mlp(), "int8").model
    hooked.register_comm_hook(None, allreduce_hook)
    skipping = DistributedDataParallel(mlp(), skip_all_reduce_unused_params=True)
    for model, arguments, message in [
        (hooked, {}, r"already has a communication hook \(allreduce_hook\)"),
        (compressed, {}, "only once"),
        (skipping, {}, "skip_all_reduce_unused_params"),
        (hooked, {"optimizer": hooked.parameters()}, "not a Parameter"),
        (hooked, {"scaler": 1024}, "takes a GradScaler"),
    ]:
        with pytest.raises(thinwire.UsageError, match=message):
            thinwire.compress(model, "int8", **arguments)
