import copy
import math
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import thinwire
from support.models import Probe, Run, assert_same_bits, from_every_rank, loss_of, mlp, noise
from support.ranks import on_ranks

SIZE = (40, 50)
SETTINGS = [
    {"momentum": 0.9},
    {"momentum": 0.9, "nesterov": True},
    {"momentum": 0.9, "weight_decay": 0.05},
    {"momentum": 0.8, "weight_decay": 0.05, "nesterov": True},
    {"momentum": 0, "weight_decay": 0.05},
]
# Every entry is sent, but through DGC's own momentum and step. Only its rounding is left.
ALL_BUT_DENSE = "dgc:density=0.9999,masking=false"


def as_published(weight, steps, *, count, masking, momentum, nesterov=False, weight_decay=0.0):
    """The paper's algorithm for all ranks at once, with values rounded as on the wire."""
    ranks = dist.get_world_size()
    velocity, backlog = torch.zeros(2, ranks, weight.numel())
    weight, decay_buffer = weight.detach().flatten().clone(), 0
    for step in range(steps):
        grads = torch.stack([noise(SIZE, step, rank).flatten() for rank in range(ranks)])
        velocity = momentum * (velocity + grads) if nesterov else momentum * velocity + grads
        backlog += velocity + grads if nesterov else velocity
        chosen = backlog.abs().topk(count).indices
        values = backlog.gather(1, chosen).bfloat16().float()
        sent = torch.zeros_like(backlog).scatter_(1, chosen, values)
        backlog -= sent
        if masking:
            velocity.scatter_(1, chosen, 0)
        decay = weight_decay * weight
        decay_buffer = momentum * decay_buffer + decay
        weight -= 0.1 * (
            sent.mean(0) + (decay + momentum * decay_buffer if nesterov else decay_buffer)
        )
    return weight


@pytest.mark.parametrize("masking", [True, False])
@pytest.mark.parametrize("sgd", SETTINGS, ids=str)
@on_ranks(3)
def test_it_follows_the_paper(sgd, masking):
    run = Run(Probe(SIZE), f"dgc:density=0.01,masking={masking}", sgd=sgd)
    expected = as_published(run.net.weights[0], 12, count=20, masking=masking, **sgd)
    for step in range(12):
        run.exchange([noise(SIZE, step)])
    torch.testing.assert_close(run.weights, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("sgd", [*SETTINGS, {"maximize": True}, {"foreach": True}], ids=str)
@on_ranks(2)
def test_momentum_is_applied_once(sgd):
    stock = Run(mlp(), None, sgd=sgd).train(20).weights
    whole = Run(mlp(), "dgc:density=1", sgd=sgd).train(20).weights
    torch.testing.assert_close(whole, stock, atol=1e-5, rtol=0)
    rounded = Run(mlp(), ALL_BUT_DENSE, sgd=sgd).train(20).weights
    torch.testing.assert_close(rounded, stock, atol=5e-4, rtol=0)


@pytest.mark.parametrize("nesterov", [False, True])
@on_ranks(2)
def test_one_cycle_lr_keeps_control_of_momentum(nesterov):
    def train(spec, cycle_momentum=True):
        run = Run(mlp(), spec, sgd={"nesterov": nesterov, "weight_decay": 0.01})
        scheduler = torch.optim.lr_scheduler.OneCycleLR(
            run.optimizer, 0.3, total_steps=20, base_momentum=0.5, cycle_momentum=cycle_momentum
        )
        for step in range(20):
            run.step(step)
            scheduler.step()
        return run.weights

    with warnings.catch_warnings(action="error"):
        stock = train(None)
        torch.testing.assert_close(train("dgc:density=1"), stock, atol=1e-5, rtol=0)
        torch.testing.assert_close(train(ALL_BUT_DENSE), stock, atol=5e-4, rtol=0)
    assert (train(None, cycle_momentum=False) - stock).abs().max() > 5e-3


@on_ranks(2)
def test_groups_optimizers_and_closures():
    def train(spec):
        net = mlp()
        model = DistributedDataParallel(net)
        groups = [{"params": net[0].parameters(), "momentum": 0.5}, {"params": net[2].parameters()}]
        first = torch.optim.SGD(groups, lr=0.1, momentum=0.9)
        second = torch.optim.SGD(net[4].parameters(), lr=0.05, momentum=0.7, nesterov=True)
        if spec:
            thinwire.compress(model, spec, optimizer=[first, second])
        for step in range(10):
            model.zero_grad()
            first.step(lambda step=step: loss_of(model, step).backward())
            second.step()
        return nn.utils.parameters_to_vector(net.parameters())

    torch.testing.assert_close(train(ALL_BUT_DENSE), train(None), atol=3e-4, rtol=0)


@on_ranks(2)
def test_accumulating_without_no_sync():
    def train(spec):
        run = Run(mlp(), spec)
        for step in range(30):
            loss_of(run.model, step).backward()
            if step % 3 == 2:
                run.optimizer.step()
                run.optimizer.zero_grad()
        return run.weights

    torch.testing.assert_close(train(ALL_BUT_DENSE), train(None), atol=5e-4, rtol=0)


@on_ranks(2)
def test_it_takes_over_from_a_dense_checkpoint():
    stock, switched = Run(mlp(), None).train(5), Run(mlp(), None).train(5)
    thinwire.compress(switched.model, ALL_BUT_DENSE, optimizer=switched.optimizer)
    later = range(5, 15)
    torch.testing.assert_close(
        switched.train(later).weights, stock.train(later).weights, atol=3e-4, rtol=0
    )


@pytest.mark.parametrize("density", [0.05, 1])
@on_ranks(2)
def test_each_rank_clips_to_its_share_of_the_limit(density):
    sizes = [SIZE, (50,), SIZE]
    clipped = Run(Probe(*sizes), f"dgc:density={density},clip=4", bucket_cap_mb=0.002)
    torch.manual_seed(0)
    by_hand = Run(Probe(*sizes), f"dgc:density={density}")
    for step, scale in enumerate([1, 1e-3, 1 + dist.get_rank()]):
        grads = [noise(size, step) * scale for size in sizes]
        shrink = min(1, 4 / math.sqrt(2) / nn.utils.get_total_norm(grads))
        clipped.exchange(grads)
        by_hand.exchange([grad * shrink for grad in grads])
    torch.testing.assert_close(clipped.weights, by_hand.weights, atol=1e-5, rtol=0)


@on_ranks(2)
def test_outside_clipping_is_refused_before_the_step_in_which_it_bites():
    run = Run(mlp(), "dgc:density=0.01")

    def step(limit):
        run.optimizer.zero_grad()
        loss_of(run.model, 0).backward()
        nn.utils.clip_grad_norm_(run.net.parameters(), limit)
        run.optimizer.step()

    for _ in range(3):
        step(1e9)
    before = run.weights
    with pytest.raises(thinwire.UsageError, match="dgc:clip="):
        step(1e-3)
    assert_same_bits(run.weights, before)


@on_ranks(2)
def test_gradients_that_are_always_halved_are_a_lower_rate():
    halved, slower = (Run(mlp(), "dgc:density=0.01", sgd={"lr": rate}) for rate in (0.1, 0.05))
    for step in range(5):
        halved.optimizer.zero_grad()
        loss_of(halved.model, step).backward()
        for param in halved.net.parameters():
            param.grad /= 2
        halved.optimizer.step()
    torch.testing.assert_close(halved.weights, slower.train(5).weights)


@on_ranks(2)
def test_warm_up_falls_in_five_stages():
    run = Run(Probe((100, 100)), "dgc:warmup_steps=10")
    same_everywhere = [noise((100, 100), step, rank=0) for step in range(12)]
    counts = [run.exchange([grad])[0].count_nonzero().item() for grad in same_everywhere]
    assert counts == [3163, 3163, 1000, 1000, 317, 317, 100, 100, 32, 32, 10, 10]


@on_ranks(3)
def test_a_costly_gather_becomes_an_all_reduce():
    run = Run(Probe((30, 30)), "dgc:density=0.3,warmup_steps=5")
    collectives = []
    for step in range(6):
        before, grad = run.wire.stats().bytes_sent, noise((30, 30), step)
        agreed = run.exchange([grad])[0]
        collectives.append(run.wire.stats().collective)
        assert run.wire.stats().bytes_sent - before <= 3600 * 4 / 3
        if step == 0:
            held = run.state["residual/weights.0"]
            torch.testing.assert_close(agreed, from_every_rank(grad - held).mean(0))
    assert collectives == ["all-reduce"] * 2 + ["all-gather"] * 4
    assert run.wire.stats().all_reduce_steps == 2


@on_ranks(2)
def test_other_optimizers_are_refused_with_advice():
    model = DistributedDataParallel(mlp())
    for optimizer, message in [
        (torch.optim.AdamW(model.parameters()), "not AdamW.*use 'int4'"),
        (torch.optim.SGD(model.parameters(), momentum=0.9, dampening=0.1), "dampening"),
        (torch.optim.SGD(mlp().parameters()), "needs the optimizer of this model"),
        (None, "needs the optimizer"),
    ]:
        with pytest.raises(thinwire.UsageError, match=message):
            thinwire.compress(model, "dgc", optimizer=optimizer)


@on_ranks(2)
def test_gradients_stay_readable_after_the_step():
    run = Run(Probe(SIZE), "dgc:density=0.01")
    run.model([noise(SIZE)]).backward()
    before = run.net.weights[0].grad.clone()
    run.optimizer.step()
    assert_same_bits(run.net.weights[0].grad, before)


@pytest.mark.parametrize("set_to_none", [True, False])
@on_ranks(2)
def test_resuming_after_a_skipped_step_gives_the_same_bits(set_to_none):
    straight, resumed = (Run(mlp(), "dgc:density=0.05") for _ in range(2))
    loss_of(straight.train(3).model, 3).backward()
    straight.optimizer.zero_grad(set_to_none)
    for part in ("net", "optimizer", "wire"):
        getattr(resumed, part).load_state_dict(copy.deepcopy(getattr(straight, part).state_dict()))
    for run in (straight, resumed):
        loss_of(run.model, 4).backward()
        run.optimizer.step()
    assert_same_bits(resumed.train(3).weights, straight.train(3).weights)


@on_ranks(2)
def test_clipping_ignores_what_an_earlier_pass_delivered():
    def train(spec):
        torch.manual_seed(0)
        run = Run(Probe(SIZE), spec)
        for step in range(20):
            run.model([noise(SIZE, step)]).backward()
            if step % 2:
                run.optimizer.step()
                run.optimizer.zero_grad()
        return run.weights

    assert_same_bits(train("dgc:density=0.1,clip=70"), train("dgc:density=0.1"))


@on_ranks(2)
def test_clipping_is_noticed_wherever_the_gradient_lies():
    run = Run(nn.Embedding(5000, 64), "dgc")

    def step(first_row):
        run.optimizer.zero_grad()
        run.model(torch.arange(first_row, first_row + 100)).square().sum().backward()
        nn.utils.clip_grad_norm_(run.net.parameters(), 0.01)
        run.optimizer.step()

    step(4000)  # One factor alone could be a constant.
    with pytest.raises(thinwire.UsageError, match="dgc:clip="):
        step(3000)


@on_ranks(2)
def test_an_sgd_that_was_not_passed_is_followed():
    run = Run(mlp(), None)
    thinwire.compress(run.model, ALL_BUT_DENSE, optimizer=torch.optim.SGD(run.net[0].parameters()))
    run.optimizer.param_groups[0]["params"][:2] = []
    stock = Run(mlp(), None)
    stock.optimizer.param_groups[0]["params"][:2] = []
    torch.testing.assert_close(run.train(10).weights, stock.train(10).weights, atol=3e-4, rtol=0)


@pytest.mark.parametrize("keeps_state", [False, True])
@pytest.mark.parametrize("settings", [{}, {"weight_decay": 0.05}, {"fused": True}], ids=str)
@on_ranks(2)
def test_an_optimizer_that_is_rebuilt_is_followed(settings, keeps_state):
    def train(spec):
        run = Run(mlp(), spec, sgd=settings).train(int(keeps_state))
        for step in range(12):
            earlier = run.optimizer
            run.optimizer = torch.optim.SGD(run.net.parameters(), 0.1, momentum=0.9, **settings)
            if keeps_state:
                run.optimizer.load_state_dict(earlier.state_dict())
            run.optimizer.param_groups[0]["lr"] = 0.1 + step / 100
            run.step(step)
        return run.weights

    torch.testing.assert_close(train(ALL_BUT_DENSE), train(None), atol=5e-4, rtol=0)


@on_ranks(2)
def test_any_optimizer_may_step_with_gradients_that_were_never_exchanged():
    run = Run(mlp(), "dgc").train(2)
    run.optimizer, before = torch.optim.AdamW(run.net.parameters()), run.weights
    with run.model.no_sync():
        assert not torch.equal(run.train(1).weights, before)


@on_ranks(2)
def test_a_later_optimizer_of_another_kind_is_refused_before_its_step():
    run = Run(mlp(), "dgc").train(2)
    run.optimizer, before = torch.optim.AdamW(run.net.parameters()), run.weights
    with pytest.raises(thinwire.UsageError, match="not AdamW"):
        run.train(1)
    assert_same_bits(run.weights, before)


@on_ranks(2)
def test_its_checkpoint_resumes_under_stock_ddp():
    compressed, stock = (Run(mlp(), spec, sgd={"fused": True}) for spec in ("dgc", None))
    stock.optimizer.load_state_dict(compressed.train(2).optimizer.state_dict())
    assert stock.train(2).weights.isfinite().all()
