"""`compress()` on a module that nothing wraps, judged against the same method under DDP."""

import copy
import gc
import io
import os
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import thinwire
from support.forked import Job, go_on_as
from support.models import (
    CORE,
    ON_UPDATES,
    Probe,
    Run,
    adamw,
    assert_ranks_agree,
    assert_same_bits,
    flat,
    from_every_rank,
    loss_of,
    mlp,
    noise,
)
from support.network import Network
from support.ranks import on_ranks
from thinwire import UsageError
from thinwire.sync.frontends import buckets


class Plain(Run):
    def __init__(self, net, spec, *, optimizer=None):
        self.net = self.model = net
        self.optimizer = (optimizer or momentum_sgd)(net.parameters())
        self.wire = thinwire.compress(net, spec, optimizer=self.optimizer)


def momentum_sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


def small_buckets():
    return mock.patch.multiple(buckets, FIRST_BUCKET_BYTES=200, BUCKET_BYTES=200)


def optimizer_for(spec):
    return momentum_sgd if spec == "dgc" else adamw


def twins(spec, make=mlp):
    """Without DDP and with it."""
    net, optimizer = make(), optimizer_for(spec)
    wrapped = Run(copy.deepcopy(net), spec, optimizer=optimizer, find_unused_parameters=True)
    return Plain(net, spec, optimizer=optimizer), wrapped


def grads(net):
    return flat(param.grad for param in net.parameters())


def mean_of_local_grads(net, loss):
    local = copy.deepcopy(net)
    local.zero_grad()
    loss(local).backward()
    return from_every_rank(grads(local)).mean(0)


@on_ranks(2)
def test_every_method_trains_to_the_bits_that_it_does_under_ddp():
    for spec in [*CORE, "signsgd", "randomk", *ON_UPDATES]:
        with small_buckets():
            plain, wrapped = (run.train(5) for run in twins(spec))
        assert torch.equal(plain.weights, wrapped.weights), spec
        assert plain.wire.stats().dense_bytes == wrapped.wire.stats().dense_bytes


@on_ranks(2)
def test_auto_changes_method_on_a_slow_link():
    with Network(seconds=100), small_buckets():
        plain, wrapped = (run.train(8) for run in twins("auto"))
    assert plain.wire.stats().chosen == wrapped.wire.stats().chosen != "dense"
    assert_same_bits(plain.weights, wrapped.weights)


@on_ranks(2)
def test_ranks_start_from_rank_0_and_then_keep_their_own_buffers():
    torch.manual_seed(dist.get_rank())
    net = nn.Sequential(nn.Linear(48, 48).requires_grad_(False), nn.BatchNorm1d(48))
    net(noise((4, 48)))
    first = from_every_rank(flat(net.state_dict().values()))[0]
    run = Plain(net, "int8")
    assert_same_bits(flat(net.state_dict().values()), first)
    assert_ranks_agree(run.train(2).weights)
    assert not torch.equal(*from_every_rank(net[1].running_mean))


@on_ranks(2)
def test_buckets_leave_during_the_pass_in_the_order_that_it_takes():
    layers, spare = mlp(), nn.Linear(48, 48)
    # It is declared in the wrong order, and with a layer that is never used.
    net = nn.ModuleList([layers[4], layers[2], layers[0], spare])
    wire, sent = thinwire.compress(net, "int8"), []
    with small_buckets():
        for step in range(2):
            inputs = noise((4, 48), step).requires_grad_()
            hidden = layers[0](inputs)
            before = wire.stats().bytes_sent
            hidden.register_hook(
                lambda _, before=before: sent.append(wire.stats().bytes_sent - before)
            )
            layers[1:](hidden).sum().backward()
    assert sent[0] == 0
    assert sent[1] >= 2 * 48 * 48


@on_ranks(2)
def test_parts_of_the_module_can_be_called_any_number_of_times():
    def loss(net):
        inputs = noise((4, 48)).requires_grad_()
        outputs = net[2](net[0].forward(net[0](inputs))) @ net[4].weight + net[4].bias
        slopes = torch.autograd.grad(outputs.sum(), [inputs, net[0].weight], create_graph=True)
        return outputs.square().mean() + slopes[0].square().mean()

    net = mlp()
    thinwire.compress(nn.ModuleList([net]), "dense")  # Neither that nor its wire is kept.
    gc.collect()
    with small_buckets():
        for _ in range(2):
            net.zero_grad()
            loss(net).backward()
            torch.testing.assert_close(grads(net), mean_of_local_grads(net, loss))


@pytest.mark.parametrize("spec", ["topk", "dgc", "thin"])
@on_ranks(2)
def test_accumulation_with_and_without_no_sync_and_a_discarded_pass(spec):
    runs = twins(spec)
    for run in runs:
        for step in range(0, 16, 4):
            loss_of(run.model, step).backward()
            torch.autograd.grad(loss_of(run.net, step), run.net[0].weight)
            run.optimizer.zero_grad(set_to_none=step == 4)
            with run.wire.no_sync():
                loss_of(run.model, step + 1).backward()
            loss_of(run.model, step + 2).backward()
            loss_of(run.model, step + 3).backward()
            run.optimizer.step()
        assert run.wire.stats().steps == 12
    assert_same_bits(*(run.weights for run in runs))


@pytest.mark.parametrize("spec", ["dense", "topk", "powersgd", "demo", "thin"])
@on_ranks(2)
def test_parameters_that_some_or_all_ranks_leave_out(spec):
    shapes, rank = [(24, 16)] * 4, dist.get_rank()
    runs = twins(spec, lambda: Probe(*shapes))
    for step in range(6):
        given = [noise(shape, 10 * step + n) for n, shape in enumerate(shapes)]
        given[1] = None if step % 2 == rank else given[1]
        given[3] = None if step % 3 != 1 else given[3]
        with small_buckets():
            ours, theirs = (run.exchange(given) for run in runs)
        assert (ours[3] is None) == (step % 3 != 1)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert_same_bits(*(run.weights for run in runs))


@on_ranks(2)
def test_two_modules_in_one_pass_of_which_one_rank_skips_a_layer():
    first, second = mlp(), mlp()
    for net in (first, second):
        thinwire.compress(net, "dense")
    for step in range(3):

        def loss(both, step=step):
            last = both[1][:4] if step and dist.get_rank() else both[1]
            return last(both[0](noise((4, 48), step))).square().mean()

        both = nn.ModuleList([first, second])
        local = copy.deepcopy(both)
        for each in (both, local):
            for param in each.parameters():
                param.grad = torch.zeros_like(param)
            with small_buckets():
                loss(each).backward()
        torch.testing.assert_close(grads(both), from_every_rank(grads(local)).mean(0))


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2)
def test_checkpoints_that_nest_and_share_a_layer(reentrant):
    def run(block, inputs):
        return checkpoint(block, inputs, use_reentrant=reentrant)

    def loss(net, repeats=2):
        hidden = net[0](noise((4, 48)))
        for _ in range(repeats):
            hidden = run(net[2], hidden)
        return run(lambda inputs: run(net[4], inputs), hidden).square().mean()

    net = mlp()
    wire = thinwire.compress(net, "dense")
    with small_buckets():
        for step in range(1, 4):
            net.zero_grad()
            loss(net).backward()
            torch.testing.assert_close(grads(net), mean_of_local_grads(net, loss))
            assert wire.stats().steps == step
        if reentrant:
            with pytest.raises(UsageError, match=r"after it had been sent.*use_reentrant=False"):
                loss(net, repeats=3).backward()


@on_ranks(2)
def test_training_goes_on_after_a_pass_that_raised():
    def fail(_):
        raise MemoryError

    with small_buckets():
        run = Plain(mlp(), "dense").train(1)
        hidden = run.net[0](noise((4, 48)))
        hidden.register_hook(fail)
        with pytest.raises(MemoryError) as caught:  # noqa: F841
            run.net[1:](hidden).sum().backward()
        run.net.zero_grad()
        loss_of(run.net, 0).backward()
    expected = mean_of_local_grads(run.net, lambda net: loss_of(net, 0))
    torch.testing.assert_close(grads(run.net), expected)


@on_ranks(2)
def test_a_compiled_module_and_a_compiled_step():
    eager = Plain(mlp(), "int8").train(3)
    whole = Plain(torch.compile(mlp(), backend="aot_eager", fullgraph=True), "int8").train(3)
    stepped = Plain(mlp(), "int8")

    @torch.compile(backend="eager")
    def backward(inputs):
        (stepped.net(inputs) - inputs.roll(1, dims=1).tanh()).square().mean().backward()

    for step in range(3):
        stepped.optimizer.zero_grad()
        backward(noise((16, 48), step))
        stepped.optimizer.step()
    for run in (whole, stepped):
        assert_same_bits(run.weights, eager.weights)


@pytest.mark.parametrize("spec", ["topk", "thin"])
@on_ranks(2)
def test_a_scaler_is_found_and_one_ranks_overflow_skips_the_step_on_all(spec):
    runs = twins(spec)
    for run in runs:
        scaler = torch.amp.GradScaler("cpu", 1024.0, growth_interval=2)
        for step in range(6):
            run.optimizer.zero_grad()
            spike = torch.inf if (step, dist.get_rank()) == (3, 1) else 1
            scaler.scale(loss_of(run.model, step) * spike).backward()
            scaler.step(run.optimizer)
            scaler.update()
        assert scaler.get_scale() == 2048
    assert runs[0].weights.isfinite().all()
    assert_same_bits(*(run.weights for run in runs))


@pytest.mark.parametrize("spec", ["topk", "thin"])
@on_ranks(2)
def test_it_resumes_from_a_checkpoint_bit_for_bit(spec, tmp_path):
    first, second = (Plain(mlp(), spec, optimizer=adamw) for _ in range(2))
    with thinwire.Checkpoints(tmp_path, model=first.net, optimizer=first.optimizer) as saved:
        first.train(3)
        saved.save(3)
    with thinwire.Checkpoints(tmp_path, model=second.net, optimizer=second.optimizer) as saved:
        assert saved.restore() == 3
    with small_buckets():
        assert_same_bits(*(run.train(range(3, 6)).weights for run in (first, second)))


@pytest.mark.parametrize("spec", ["int4", "thin"])
@on_ranks(2)
def test_copies_are_free_of_it_and_a_dropped_module_is_collected(spec):
    run, file = Plain(mlp(), spec).train(2), io.BytesIO()
    torch.save(run.net, file)
    assert b"thinwire" not in file.getvalue()
    for other in (
        copy.deepcopy(run.net),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ):
        loss_of(other, 0).backward()
    assert run.wire.stats().steps == 2
    run.wire.flush()
    weight = weakref.ref(run.net[0].weight)
    del run
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("spec", ["topk", "thin"])
@on_ranks(4)
def test_machines_of_two_ranks(spec):
    rank, shapes = dist.get_rank(), [(24, 16)] * 3
    with mock.patch.dict(os.environ, GROUP_RANK="aabb"[rank], LOCAL_WORLD_SIZE="2"):
        runs = twins(spec, lambda: Probe(*shapes))
    assert runs[0].wire.engine.context.channel.pools_ranks
    for step in range(4):
        given = [noise(shapes[0], step), noise(shapes[1], 9) if rank % 2 else None, None]
        for run in runs:
            run.exchange(given)
    assert_same_bits(*(run.weights for run in runs))


def outlasting_a_rank(rank):
    run = Plain(mlp(), "dense").train(2)
    if not go_on_as([1, 2]):
        return None
    expected = mean_of_local_grads(run.net, lambda net: loss_of(net, 0))
    run.train(1)
    return torch.allclose(grads(run.net), expected, atol=1e-7)


@pytest.mark.usefixtures("workdir")
def test_it_follows_the_job_to_fewer_ranks():
    assert Job(3, outlasting_a_rank).results == [None, True, True]


@on_ranks(2)
def test_a_second_call_is_refused_unless_it_covers_more():
    net = mlp()
    net[0].requires_grad_(False)
    run = Plain(net, "thin").train(2)
    for again in (net, net[2], net[:3]):
        with pytest.raises(UsageError, match="is compressed already"):
            thinwire.compress(again, "int8")
    net[0].requires_grad_(True)
    with pytest.warns(thinwire.ThinwireWarning, match=r"0.weight was frozen.*compress\(\) again"):
        run.train(1)
    with pytest.raises(UsageError, match="is compressed already"):
        thinwire.compress(net[:3], "int8")
    wire = thinwire.compress(net, "int8")
    run.optimizer.state.clear()
    assert_ranks_agree(run.train(2).weights)
    assert (run.wire.stats().steps, wire.stats().steps) == (3, 2)


@on_ranks(2)
def test_ddp_around_it_is_refused_whichever_came_first():
    after, before = Plain(mlp(), "int8").net, DistributedDataParallel(mlp())
    thinwire.compress(before.module, "int8")
    for model in (DistributedDataParallel(after), before):
        with pytest.raises(UsageError, match=r"exchanged twice.*pass the wrapper to compress"):
            loss_of(model, 0)
    run = Run(mlp(), "int8").train(1)
    with pytest.raises(UsageError, match="compressed since DDP wrapped the model"):
        thinwire.compress(run.net, "int8")


@on_ranks(2)
def test_a_wrong_module_on_any_rank_is_refused_on_all():
    rank, partly = dist.get_rank(), mlp()
    partly[0].requires_grad_(rank == 0)
    for module, message in [
        (nn.LazyLinear(4), "weight has no shape yet"),
        (nn.Linear(4, 4, device="meta"), "on the meta device"),
        (nn.DataParallel(mlp()), "DataParallel keeps its replicas in one process"),
        (nn.Embedding(4, 4, sparse=True), "remove sparse=True"),
        (nn.Tanh() if rank else mlp(), "Tanh has no parameter that requires a gradient"),
        (mlp(depth=1 + rank), "rank 0: int8, for 2,352 trainable.*\n  rank 1: int8, for 4,704"),
        (partly, "ranks disagree"),
    ]:
        with pytest.raises(UsageError, match=message):
            thinwire.compress(module, "int8")
