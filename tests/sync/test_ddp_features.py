"""The ways of using DDP that trip up communication hooks."""

import copy
import gc
import io
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

import thinwire
from support.models import (
    COMPOSED,
    FORGETFUL,
    METHODS,
    SMALL_BUCKETS,
    Probe,
    Run,
    assert_ranks_agree,
    assert_same_bits,
    flat,
    from_every_rank,
    loss_of,
    mlp,
    noise,
)
from support.ranks import on_ranks

one_of_each_kind = pytest.mark.parametrize("spec", ["dense", "int4", "topk", "dgc", "powersgd"])


@on_ranks(3)
def test_the_result_is_the_mean_as_under_stock_ddp():
    stock = Run(mlp(), None).train(5).weights
    torch.testing.assert_close(Run(mlp(), "dense").train(5).weights, stock, atol=1e-6, rtol=0)
    for spec in ("fp16", "bf16", "int8"):
        torch.testing.assert_close(Run(mlp(), spec).train(5).weights, stock, atol=3e-4, rtol=0)


@pytest.mark.parametrize(
    "mode", ["static_graph", "find_unused_parameters", "gradient_as_bucket_view"]
)
@one_of_each_kind
@on_ranks(2)
def test_state_follows_parameters_however_ddp_regroups_them(spec, mode):
    other = Run(mlp(depth=6), spec, **SMALL_BUCKETS, **{mode: True}).train(5)
    assert_same_bits(other.weights, Run(mlp(depth=6), spec).train(5).weights)


@one_of_each_kind
@on_ranks(2)
def test_no_sync_sends_the_sum_once(spec):
    accumulating, whole = Run(mlp(), spec), Run(mlp(), spec)
    for step in range(0, 6, 2):
        accumulating.optimizer.zero_grad()
        with accumulating.model.no_sync():
            loss_of(accumulating.model, step).backward()
        loss_of(accumulating.model, step + 1).backward()
        accumulating.optimizer.step()
        whole.step(step, lambda model, n: loss_of(model.module, n) + loss_of(model, n + 1))
    assert accumulating.wire.stats().steps == 3
    assert_same_bits(accumulating.weights, whole.weights)


@on_ranks(2)
def test_no_sync_in_a_static_graphs_first_iteration_is_refused():
    run = Run(mlp(), "int8", static_graph=True)
    with pytest.raises(thinwire.UsageError, match="first iteration"), run.model.no_sync():
        loss_of(run.model, 0)
    with run.train(1).model.no_sync():
        loss_of(run.model, 1).backward()


@pytest.mark.parametrize("spec", ["int4", "sign", "topk", "dgc", "powersgd"])
@on_ranks(2)
def test_unused_parameters_lose_nothing(spec):
    size = (40, 50)
    run = Run(Probe(size, size), spec, sgd={"momentum": 0}, find_unused_parameters=True)
    given = delivered = torch.zeros(size)
    for step, users in enumerate([{0, 1}, set(), {1}, set(), {0, 1}]):
        grad = noise(size, step) if dist.get_rank() in users else None
        agreed = run.exchange([noise(size), grad])[1]
        assert (agreed is None) == (not users)
        given = given + (0 if grad is None else grad)
        delivered = delivered + (0 if agreed is None else agreed)
    expected = from_every_rank(given - run.state["residual/weights.1"]).mean(0)
    torch.testing.assert_close(delivered, expected, atol=1e-5, rtol=0)
    assert_ranks_agree(run.weights)


@pytest.mark.parametrize("spec", [*METHODS, *COMPOSED, "dgc:warmup_steps=4,clip=1"])
@on_ranks(3)
def test_join_with_uneven_inputs(spec):
    run = Run(mlp(), spec, **SMALL_BUCKETS)
    with run.model.join():
        run.train([0, 2, 5][dist.get_rank()])
    assert run.wire.stats().steps == 5
    assert run.weights.isfinite().all()
    assert_ranks_agree(run.weights)


@on_ranks(2)
def test_join_with_a_shrinking_divisor_is_refused():
    run = Run(mlp(), "int8")
    with (
        pytest.raises(thinwire.UsageError, match="divide_by_initial_world_size"),
        run.model.join(divide_by_initial_world_size=False),
    ):
        run.train(1)


@pytest.mark.parametrize("spec", ["int8", "topk", "dgc", "powersgd", "adaq", *COMPOSED[::3]])
@on_ranks(2)
def test_channels_last(spec):
    size, net = (32, 16, 3, 3), Probe((32, 16, 3, 3)).to(memory_format=torch.channels_last)
    run, grad = Run(net, spec), noise(size)
    agreed = run.exchange([grad])[0]
    assert agreed.is_contiguous(memory_format=torch.channels_last)
    expected = from_every_rank(grad - run.state["residual/weights.0"]).mean(0)
    torch.testing.assert_close(agreed, expected)


@pytest.mark.parametrize("spec", METHODS)
@on_ranks(3)
def test_mixed_dtypes(spec):
    dtypes, size = [torch.float32, torch.bfloat16, torch.float16, torch.float64], (40, 50)

    def build():
        torch.manual_seed(0)
        net = Probe(*[size, (50,)] * len(dtypes))
        for index, param in enumerate(net.weights):
            param.data = param.data.to(dtypes[index // 2])
        return net

    run, regrouped = Run(build(), spec), Run(build(), spec, bucket_cap_mb=1e-5)
    grads = [noise(param.shape).to(param.dtype) for param in run.net.weights]
    for index, agreed in enumerate(run.exchange(grads)):
        held = run.state.get(f"residual/weights.{index}", 0)
        assert agreed.dtype == grads[index].dtype
        held = held / 0.1 if spec == "efsignsgd" else held
        expected = from_every_rank(grads[index].float() - held).mean(0)
        if spec in FORGETFUL:
            assert torch.cosine_similarity(agreed.float().flatten(), expected.flatten(), 0) > 0.4
        else:
            torch.testing.assert_close(agreed.float(), expected, atol=0.02, rtol=0)
    assert all(tensor.dtype == torch.float32 for tensor in run.state.values())
    regrouped.exchange(grads)
    for _ in range(2):
        assert_same_bits(flat(run.exchange(grads)), flat(regrouped.exchange(grads)))
    assert_ranks_agree(run.weights)


@on_ranks(2)
def test_sparse_gradients_are_refused():
    with pytest.raises(thinwire.UsageError, match=r"0: sparse gradients .* remove sparse=True"):
        Run(nn.Sequential(nn.Embedding(10, 4, sparse=True)), "int8")


@pytest.mark.parametrize("spec", ["int4", "dgc"])
@on_ranks(2)
def test_the_model_can_still_be_copied_saved_and_freed(spec):
    run = Run(mlp(), spec).train(2)
    assert_same_bits(flat(copy.deepcopy(run.model).parameters()), run.weights)
    torch.save(run.model, io.BytesIO())
    wrapper = weakref.ref(run.model)
    del run.model
    gc.collect()
    assert wrapper() is None
    assert run.wire.stats().steps == 2
    residual = weakref.ref(run.state["residual/0.weight"])
    del run.wire
    gc.collect()
    assert residual() is None
    run.optimizer.step()


@pytest.mark.parametrize("spec", ["int4", "sign", "topk", "dgc", "powersgd"])
@on_ranks(2)
def test_accumulating_through_different_heads_counts_nothing_twice(spec):
    size = (40, 50)
    run = Run(Probe(size, size), spec, sgd={"momentum": 0}, find_unused_parameters=True)
    run.model([noise(size), None]).backward()
    run.model([None, noise(size, 1)]).backward()
    expected = from_every_rank(noise(size) - run.state["residual/weights.0"]).mean(0)
    torch.testing.assert_close(run.net.weights[0].grad, expected, atol=1e-5, rtol=0)
