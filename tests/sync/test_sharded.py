"""HSDP on a CPU mesh of two replicas by two shards, judged against torch's own."""

import copy
import functools
import math
import sys
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

import thinwire
from support.commands import run as run_command
from support.models import (
    METHODS,
    Probe,
    assert_ranks_agree,
    assert_same_bits,
    flat,
    from_every_rank,
    noise,
)
from support.network import Network
from support.ranks import on_ranks

SHARDABLE = [name for name in METHODS if name != "dgc"]
WIDTH = 33
"""Odd, so that second shards are padded. The head has one row, so its second shard is empty."""


@functools.cache
def mesh_of(*shape):
    names = ("replicate", "shard", "tensor")[: len(shape)]
    return init_device_mesh("cpu", shape, mesh_dim_names=names)


def fsdp():
    """Imported in the ranks alone, since it is slow."""
    import torch.distributed.fsdp

    warnings.filterwarnings("ignore", "FSDP2-wrapped module")
    return torch.distributed.fsdp


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.head = nn.Linear(WIDTH, 1)
        self.gain = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x, route=(0, 1), call=nn.Module.__call__, gain=True):
        x = x * self.gain if gain else x
        for number in route:
            x = call(self.blocks[number], x).tanh()
        return self.head(x).float()


class Sharded:
    """A model under HSDP with AdamW. Without a spec, FSDP is left as it comes."""

    def __init__(self, spec, net=None, *, shape=(2, 2), scaler=None, **options):
        self.model, self.mesh = net or Net(), mesh_of(*shape)
        self.parts = [*getattr(self.model, "blocks", ()), self.model]
        for part in self.parts:
            fsdp().fully_shard(part, mesh=self.mesh, **options)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        if spec:
            self.wire = thinwire.compress(self.model, spec, optimizer=self.optimizer, scaler=scaler)

    def loss(self, step, **how):
        inputs = noise((16, WIDTH), step)
        return (self.model(inputs, **how) - inputs[:, :1].tanh()).square().mean()

    def backward(self, step, **how):
        self.loss(step, **how).backward()

    def train(self, steps, backward=backward):
        for step in range(steps) if isinstance(steps, int) else steps:
            self.optimizer.zero_grad()
            backward(self, step)
            self.optimizer.step()
        return self

    @property
    def weights(self):
        return flat(param.to_local() for param in self.model.parameters())

    @property
    def grads(self):
        return flat(p.grad.to_local() for p in self.model.parameters() if p.grad is not None)

    def assert_replicas_agree(self):
        assert_ranks_agree(self.weights, self.mesh.get_group(0))


@pytest.mark.parametrize("set_to_none", [True, False])
@on_ranks(4)
def test_a_discarded_pass_leaves_no_trace(set_to_none):
    def after_a_discarded_pass(run, step):
        (-1000 * run.loss(100 + step)).backward()
        run.optimizer.zero_grad(set_to_none)
        run.backward(step)

    assert_same_bits(
        Sharded("topk").train(4, after_a_discarded_pass).weights, Sharded("topk").train(4).weights
    )


@on_ranks(4)
def test_auto_switches_every_shard_on_one_step():
    with Network(0.7, free=0 if dist.get_rank() == 3 else 2**40) as network:
        run = Sharded("auto").train(6)
    assert run.wire.stats().method == "bf16"
    assert len(network.lines) == 1
    run.assert_replicas_agree()
    Sharded("auto").train(5).assert_replicas_agree()  # With the real measurements.
    with pytest.raises(thinwire.UsageError, match="thin works only with DistributedDataParallel"):
        Sharded("thin")


def bytes_all_reduced(run, *arguments):
    """Train, and count the floats that go to an all-reduce between replicas."""
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
        run.train(*arguments)
    sent = [(*call.args, call.kwargs.get("group")) for call in spy.call_args_list]
    crossing = [args[0] for args in sent if run.mesh.get_group(0) in args[1:]]
    return sum(tensor.nbytes for tensor in crossing), {tensor.dtype for tensor in crossing}


def accumulating(switch):
    def backward(run, step):
        for micro in range(3):
            if switch:
                getattr(run.model, switch)(micro == 2)
            run.backward(3 * step + micro)

    return backward


def clipped(run, step):
    run.backward(step)
    assert nn.utils.clip_grad_norm_(run.model.parameters(), 0.01).full_tensor() > 0.01


def summed_and_divided(run, step):
    for part in run.parts:
        part.set_force_sum_reduction_for_comms(True)  # Gloo has no scaled sum.
        part.set_gradient_divide_factor(2.0 ** (step + 3))
    run.backward(step)


def divided_by_the_shards(run, step):
    for part in run.parts:
        part.set_gradient_divide_factor(2.0)
    run.backward(step)


def checkpointed(**options):
    return functools.partial(Sharded.backward, call=functools.partial(checkpoint, **options))


def policy(param_dtype, reduce_dtype=None):
    return {"mp_policy": fsdp().MixedPrecisionPolicy(param_dtype, reduce_dtype)}


LOOPS = {
    "plain": Sharded.backward,
    "gradient_sync": accumulating("set_requires_gradient_sync"),
    "all_reduce": accumulating("set_requires_all_reduce"),
    "every_pass": accumulating(None),
    "clipped": clipped,
    "summed": summed_and_divided,
    "divided": divided_by_the_shards,
    "checkpointed": checkpointed(use_reentrant=False),
    "reentrant": checkpointed(use_reentrant=True),
    "unused": lambda run, step: run.backward(step, route=[step % 2], gain=step % 2),
    "block_twice": functools.partial(Sharded.backward, route=(0, 1, 0)),
    "two_forwards": lambda run, step: (run.loss(step) + run.loss(step + 9)).backward(),
}


@pytest.mark.parametrize("loop", LOOPS)
@on_ranks(4)
def test_dense_has_stock_hsdps_bits_and_bytes(loop):
    stock, ours = Sharded(None), Sharded("dense").train(2, LOOPS[loop])
    sent, _ = bytes_all_reduced(stock, 2, LOOPS[loop])
    assert_same_bits(ours.grads, stock.grads)
    assert_same_bits(ours.weights, stock.weights)
    stats = ours.wire.stats()
    assert stats.bytes_sent == stats.dense_bytes == sent
    assert stats.steps == (6 if loop == "every_pass" else 2)


@pytest.mark.parametrize(
    ("stored", "computed", "reduced"),
    [
        (torch.float32, torch.bfloat16, None),
        (torch.float32, torch.bfloat16, torch.float32),
        (torch.bfloat16, torch.bfloat16, torch.float32),
        (torch.float32, torch.float16, None),
    ],
)
@on_ranks(4)
def test_mixed_precision(stored, computed, reduced):
    stock, dense, lossy = (
        Sharded(spec, Net().to(stored), **policy(computed, reduced))
        for spec in (None, "dense", "int8")
    )
    sent, _ = bytes_all_reduced(stock, 1)
    # Halving before the sum rounds float16's subnormals.
    slack = 2**-22 if computed == torch.float16 else 0
    torch.testing.assert_close(dense.train(1).grads, stock.grads, rtol=4096 * slack, atol=slack)
    assert (lossy.train(1).grads - stock.grads).norm() < 0.02 * stock.grads.norm()
    assert lossy.wire.stats().dense_bytes == sent
    lossy.assert_replicas_agree()


@on_ranks(4)
def test_other_layouts():
    from torch.distributed.tensor import Shard

    def by_columns(param):
        return Shard(param.dim() - 1)

    for options in ({"shard_placement_fn": by_columns}, {"shape": (4, 1)}):
        stock, ours = (Sharded(spec, Probe((3, 8), (6,)), **options) for spec in (None, "dense"))
        for run in (stock, ours):
            run.model([noise((3, 8)), noise((6,))]).backward()
        torch.testing.assert_close(ours.grads, stock.grads)
        assert_ranks_agree(ours.grads, ours.mesh.get_group(0))


@on_ranks(4)
def test_only_payloads_cross_and_they_leave_during_the_backward_pass():
    run, sent_by_then = Sharded("int4"), []
    # Two replicas swap small payloads in one message.
    swaps = mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single)
    with swaps as spy:
        assert bytes_all_reduced(run, 2)[0] == 0
    payloads = [call.args[1] for call in spy.call_args_list]
    dense, _ = bytes_all_reduced(Sharded(None), 2)
    stats = run.wire.stats()
    assert (stats.bytes_sent, stats.dense_bytes) == (sum(each.nbytes for each in payloads), dense)
    assert {each.dtype for each in payloads} == {torch.int32}
    assert stats.ratio > 6

    def watch(block, x):
        output = block(x)
        output.register_hook(lambda _: sent_by_then.append(spy.call_count))
        return output

    loss = run.loss(2, call=watch)
    with swaps as spy:
        loss.backward()
    assert sent_by_then == [0, 1]


@on_ranks(4)
def test_int4_learns_as_stock_hsdp_does():
    stock, ours = Sharded(None), Sharded("int4")
    with torch.no_grad():
        before = stock.loss(99)
    stock.model.reshard()
    expected, reached = stock.train(15).loss(99), ours.train(15).loss(99)
    assert reached < 0.5 * before
    assert abs(reached - expected) < 0.05 * before


@pytest.mark.parametrize("spec", SHARDABLE)
@on_ranks(4)
def test_replicas_agree_and_one_ranks_overflow_stops_every_rank(spec):
    scaler = torch.amp.GradScaler("cpu", init_scale=64)
    run = Sharded(spec, Probe((WIDTH, 40), (1,)), scaler=scaler)
    for step in range(3):
        grads, before = [noise((WIDTH, 40), step), noise((1,), step)], run.weights
        if step == 1 and dist.get_rank() == 0:
            grads[0][-1, -1] = math.inf  # In a shard that other ranks hold, beside its padding.
        run.optimizer.zero_grad()
        scaler.scale(run.model(grads)).backward()
        scaler.step(run.optimizer)
        scaler.update()
        assert torch.equal(run.weights, before) == (step == 1)
    assert scaler.get_scale() == 32
    assert all(each.isfinite().all() for each in run.wire.state_dict()["tensors"].values())
    run.assert_replicas_agree()


@pytest.mark.parametrize("spec", ["topk:density=0.001", "randomk:density=0.001"])
@on_ranks(4)
def test_a_sparse_method_does_not_mark_an_overflow_in_the_padding(spec):
    run = Sharded(spec, Probe((3, 64)))  # Half of the second shard is padding.
    for _ in range(4):
        run.optimizer.zero_grad()
        run.model([torch.full((3, 64), math.inf)]).backward()
        assert not run.grads.isfinite().all()


@pytest.mark.parametrize("spec", ["sign", "powersgd:rank=1"])
@pytest.mark.parametrize("loop", ["every_pass", "block_twice", "unused", "summed"])
@on_ranks(4)
def test_what_is_delivered_and_what_is_owed_add_up(spec, loop):
    stock, ours = Sharded(None), Sharded(spec)
    for step in range(2):
        LOOPS[loop](stock, step)
        LOOPS[loop](ours, step)
    state = ours.wire.state_dict()["tensors"]
    for number in range(2):
        got, whole = (run.model.blocks[number].weight.grad.to_local() for run in (ours, stock))
        owed = from_every_rank(state[f"residual/blocks.{number}.weight"], ours.mesh.get_group(0))
        assert not torch.allclose(got, whole)
        torch.testing.assert_close(got + owed.mean(0)[: len(got)], whole)


@pytest.mark.parametrize("spec", ["int8", "powersgd:rank=1", "signsgd"])
@on_ranks(4)
def test_four_replicas_agree(spec):
    run = Sharded(spec, shape=(4, 1)).train(2, LOOPS["block_twice"])
    run.assert_replicas_agree()
    assert run.wire.stats().ratio > 1.5


@on_ranks(4)
def test_rules_see_plain_names_and_empty_shards():
    net = Net()
    net.blocks[1] = checkpoint_wrapper(net.blocks[1])
    stock = Sharded(None).train(1)
    ours = Sharded("sign;blocks.1.weight=dense;head.*=dense", net).train(1)
    pairs = zip(stock.model.named_parameters(), ours.model.parameters(), strict=True)
    exact = {n for (n, a), b in pairs if torch.equal(a.grad.to_local(), b.grad.to_local())}
    assert exact == {"blocks.1.weight", "head.weight", "head.bias"}
    bias = ours.model.blocks[0].bias.grad.to_local(), stock.model.blocks[0].bias.grad.to_local()
    assert (bias[0] - bias[1]).norm() < 0.02 * bias[1].norm()  # A vector has 8 bits.


@on_ranks(4)
def test_frozen_parameters():
    net = Net()
    net.blocks[0].requires_grad_(False)
    net.blocks[1].bias.requires_grad_(False)
    run = Sharded("int4", net)
    net.gain.requires_grad_(False)
    assert run.train(1).model.gain.grad is None
    net.gain.requires_grad_(True)
    assert run.train(1).model.gain.grad is not None
    run.assert_replicas_agree()
    kept = {key.partition("/")[2] for key in run.wire.state_dict()["tensors"]}
    assert kept == {"gain", "blocks.1.weight", "head.weight", "head.bias"}
    net.blocks[1].bias.requires_grad_(True)
    with pytest.raises(thinwire.UsageError, match=r"blocks\.1\.bias has a gradient, but was froz"):
        run.train(1)


@on_ranks(4)
def test_a_model_from_the_meta_device_and_gradient_hooks():
    stock, seen = Sharded(None), []
    with torch.device("meta"):
        net = Net()
    ours = Sharded("dense", net)
    net.to_empty(device="cpu").load_state_dict(stock.model.state_dict())
    net.gain.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.to_local().clone()))
    ours.backward(0)
    stock.backward(0)
    assert_same_bits(ours.grads, stock.grads)
    assert_same_bits(torch.cat(seen), stock.model.gain.grad.to_local())


@on_ranks(4)
def test_a_failed_backward_pass_leaves_no_gradient_behind():
    def failing(block, x):
        if block is ours.model.blocks[0]:
            x.register_hook(lambda _: 1 / 0)
        return block(x)

    stock, ours = Sharded(None), Sharded("dense")
    with pytest.raises(ZeroDivisionError):
        ours.backward(5, call=failing)
    ours.model.reset_iter_state()
    for run in (stock, ours):
        run.backward(0)
    assert_same_bits(*(run.model.blocks[1].weight.grad.to_local() for run in (ours, stock)))


@pytest.mark.parametrize("spec", ["int4", "powersgd:rank=1"])
@on_ranks(4)
def test_a_resumed_run_has_the_same_bits(spec, tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def state_of(run):
        model, optimizer = get_state_dict(run.model, run.optimizer)
        return {"model": model, "optimizer": optimizer}

    first, second = Sharded(spec).train(2), Sharded(spec)
    own = tmp_path / f"wire-{dist.get_rank()}.pt"
    dcp.save(state_of(first), checkpoint_id=tmp_path)
    torch.save(first.wire.state_dict(), own)

    dcp.load(state := state_of(second), checkpoint_id=tmp_path)
    set_state_dict(
        second.model,
        second.optimizer,
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
    )
    second.wire.load_state_dict(torch.load(own))
    assert_same_bits(second.train([2, 3]).weights, first.train([2, 3]).weights)
    assert second.wire.stats() == first.wire.stats()


@on_ranks(4)
def test_a_state_from_elsewhere_is_refused():
    wire, rank, states = Sharded("int4").wire, dist.get_rank(), [None] * 4
    dist.all_gather_object(states, copy.deepcopy(wire.state_dict()))
    ddp = nn.parallel.DistributedDataParallel(Net())
    for state, message in [
        (states[rank ^ 1], f"from replica {rank // 2}, shard {1 - rank % 2} of a 2×2 mesh, but"),
        (states[rank ^ 2], f"from replica {1 - rank // 2}, shard {rank % 2} of a 2×2 mesh, but"),
        (Sharded("int4", shape=(4, 1)).wire.state_dict(), "of a 4×1 mesh, but this rank is"),
        (thinwire.compress(ddp, "int4").state_dict(), "from a model that was not sharded"),
        ({}, "not the result of wire.state_dict"),
    ]:
        with pytest.raises(thinwire.UsageError, match=message):
            wire.load_state_dict(state)


@on_ranks(4)
def test_checkpoints_take_the_wire_and_refuse_the_model(tmp_path):
    first, second = Sharded("int4").train(1), Sharded("int4")
    for objects in ({"model": first.model}, {"optimizer": first.optimizer}):
        with pytest.raises(thinwire.UsageError, match=r"DTensor.*torch\.distributed\.checkpoint"):
            thinwire.Checkpoints(tmp_path, **objects)
    with thinwire.Checkpoints(tmp_path, wire=first.wire) as saved:
        saved.save(1)
    with thinwire.Checkpoints(tmp_path, wire=second.wire) as saved:
        assert saved.restore() == 1
    assert_same_bits(*(flat(run.wire.state_dict()["tensors"].values()) for run in (first, second)))


@on_ranks(4)
def test_other_kinds_of_sharding_are_refused():
    from torch.distributed._composable.replicate_with_fsdp import replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    shard, mesh, cube = fsdp().fully_shard, mesh_of(2, 2), mesh_of(2, 1, 2)
    split = parallelize_module(nn.Linear(4, 4), cube["tensor"], ColwiseParallel())
    partly, mixed, hooked = Net(), Net(), Sharded(None).model
    shard(partly.head, mesh=mesh)
    shard(mixed.head, mesh=mesh_of(4, 1))
    hooked.set_all_reduce_hook(print)
    offload = fsdp().CPUOffloadPolicy(pin_memory=False)
    for model, message in [
        (fsdp().FullyShardedDataParallel(Net(), device_id=torch.device("cpu")), "FSDP1"),
        (shard(Net(), mesh=mesh["shard"]), "FSDP2 without a replicate dimension"),
        (shard(Net(), mesh=mesh_of(1, 4)), "this 1×4 mesh has one rank"),
        (replicate(Net(), mesh=mesh["replicate"]), r"under replicate\(\)"),
        (shard(split, mesh=cube["replicate", "shard"]), "tensor parallelism"),
        (shard(Net(), mesh=mesh, offload_policy=offload), "CPU offload"),
        (shard(mixed, mesh=mesh), "gain and head.weight are on different meshes"),
        (shard(nn.ReLU(), mesh=mesh), "none of this model's parameters"),
        (shard(nn.Linear(2, 2, dtype=torch.complex64), mesh=mesh), "weight is complex"),
        (partly, "only parts of this Net are sharded"),
        (hooked, "set_all_reduce_hook"),
        (Sharded("int8").model, "only once"),
    ]:
        with pytest.raises(thinwire.UsageError, match=message):
            thinwire.compress(model, "int4")


@on_ranks(4)
def test_what_shows_only_in_the_first_step_is_refused_there():
    part, hooked = Sharded(None), Sharded("int4")
    thinwire.compress(part.model.blocks[1], "int4")
    hooked.model.set_all_reduce_hook(print)
    for run, message in [(part, "part of a larger sharded model"), (hooked, "set_all_reduce_hook")]:
        with pytest.raises(thinwire.UsageError, match=message):
            run.train(1)


@on_ranks(4)
def test_wrong_calls_stop_every_rank_and_change_nothing():
    run, is_odd_one = Sharded(None), dist.get_rank() == 3
    for spec, arguments, message in [
        ("dgc", {}, "dgc does not work on a sharded model"),
        ("int4;head.*=dgc", {}, "dgc does not work on a sharded model"),
        ("topk:scope=global", {}, "scope=global does not work on a sharded model"),
        ("int4", {"scaler": 1024}, "takes a GradScaler"),
        ("int8" if is_odd_one else "int4", {}, "rank 3: int8"),
        ("int5" if is_odd_one else "int4", {}, "unknown method 'int5'"),
    ]:
        with pytest.raises(thinwire.UsageError, match=message):
            thinwire.compress(run.model, spec, **arguments)
    assert_same_bits(run.train(1).weights, Sharded(None).train(1).weights)


@on_ranks(4)
def test_a_torch_without_a_private_name_is_refused():
    model = Sharded(None).model
    del model._get_fsdp_state()._fsdp_param_groups[0].fsdp_params[0].padded_sharded_param_size
    with pytest.raises(thinwire.UsageError, match=r"FSDPParam\.padded_sharded_param_size, which"):
        thinwire.compress(model, "int4")


def test_compress_does_not_import_fsdp():
    code = "import sys, thinwire; thinwire.compress; print('torch.distributed.fsdp' in sys.modules)"
    assert run_command(sys.executable, "-c", code).stdout == "False\n"
