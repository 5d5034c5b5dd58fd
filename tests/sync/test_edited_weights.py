"""Methods follow a script that changes weights in place, or stops training a layer."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import thinwire
from support.models import (
    APART,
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
from support.ranks import on_ranks

training_apart = pytest.mark.parametrize("spec", APART)
EDITS = {
    "init": lambda weight: nn.init.zeros_(weight),
    "copy through data": lambda weight: weight.data.copy_(noise(weight.shape, rank=0)),
    "one row through data": lambda weight: weight.data[7].fill_(0.5),
    "negation through data": lambda weight: weight.data.neg_(),
}


def start(spec, **options):
    return Run(mlp(), spec, optimizer=adamw, **options)


def stand_still(run):
    run.optimizer.param_groups[0]["lr"] = 0
    return run


@pytest.mark.parametrize("edit", EDITS)
@training_apart
@on_ranks(3)
def test_an_edit_lasts(spec, edit):
    run = start(spec).train(5)
    weight = run.net[2].weight
    EDITS[edit](weight)
    written = from_every_rank(weight.detach()).mean(0)
    stand_still(run).train(12)
    torch.testing.assert_close(weight.detach(), written)
    with run.wire.synced():
        torch.testing.assert_close(weight.detach(), written)
    assert_ranks_agree(run.shared)


@training_apart
@on_ranks(2)
def test_an_edit_between_a_backward_pass_and_its_step_lasts(spec):
    run = stand_still(start(spec).train(5))
    loss_of(run.model, 0).backward()
    nn.init.ones_(run.net[2].weight)
    run.optimizer.step()
    assert run.train(12).net[2].weight.eq(1).all()


@training_apart
@on_ranks(2)
def test_an_edit_just_before_a_flush_is_not_rounded(spec):
    run, written = start(spec).train(5), noise((48, 48), rank=0)
    run.net[2].weight.data.copy_(written)
    run.wire.flush()
    assert_same_bits(run.net[2].weight.detach(), written)
    assert_ranks_agree(run.weights)


@training_apart
@on_ranks(3)
def test_an_edit_that_changes_only_one_ranks_weights_hangs_nobody(spec):
    run = start(spec).train(5)
    if dist.get_rank() == 1:
        run.net[2].weight.data.clamp_(-0.01, 0.01)
    assert_ranks_agree(run.train(12).shared)
    assert not run.wire.state_dict()["progress"]["edited"]


@on_ranks(2)
def test_weights_that_are_clamped_in_every_step_stay_clamped_and_learn():
    def train(spec):
        run = Run(mlp(depth=1), spec, optimizer=adamw)
        for step in range(90):
            run.step(step)
            run.net[0].weight.data.clamp_(-0.3, 0.3)
        run.wire.flush()
        assert run.net[0].weight.abs().max() <= 0.3
        return loss_of(run.net, 1000, 48).item()

    with pytest.warns(thinwire.ThinwireWarning, match=r"keeps changing 0\.weight in place"):
        assert train("thin") < 1.1 * train("dense")


@training_apart
@on_ranks(2)
def test_an_average_that_is_copied_in_is_what_synced_shows_and_copying_back_leaves_no_trace(spec):
    run = start(spec).train(5)
    if dist.get_rank() == 0:
        own, average = [p.detach().clone() for p in run.net.parameters()], mlp()
        for param, mean in zip(run.net.parameters(), average.parameters(), strict=True):
            param.data.copy_(mean)
        assert_same_bits(run.shared, flat(average.parameters()))
        for param, kept in zip(run.net.parameters(), own, strict=True):
            param.data.copy_(kept)
    assert_same_bits(run.train(range(5, 10)).weights, start(spec).train(10).weights)


@on_ranks(2)
def test_thin_refuses_a_script_that_overwrites_what_arrives_in_the_backward_pass():
    run = start("thin")

    def sharpness_aware_step(step):
        kept = [param.detach().clone() for param in run.net.parameters()]
        for param in run.net.parameters():
            param.data.add_(noise(param.shape, step), alpha=0.01)
        loss_of(run.model, step).backward()
        for param, weights in zip(run.net.parameters(), kept, strict=True):
            param.data = weights
        run.optimizer.step()

    with pytest.raises(thinwire.UsageError, match="as SAM does"):
        list(map(sharpness_aware_step, range(5)))


@pytest.mark.parametrize("order", [("net", "wire"), ("wire", "net")])
@training_apart
@on_ranks(2)
def test_resuming_at_any_step_after_an_edit_gives_the_same_bits(spec, order):
    straight, resumed = (start(spec).train(5) for _ in range(2))
    for run in (straight, resumed):
        run.net[2].weight.data.mul_(0.5)
    for step in range(5, 11):
        with resumed.wire.synced():
            parts = {p: getattr(resumed, p).state_dict() for p in ("optimizer", *order)}
            parts = copy.deepcopy(parts)
        dist.broadcast_object_list(first_ranks := [parts["net"]])
        parts["net"] = first_ranks[0]
        resumed = start(spec)
        for part, state in parts.items():
            getattr(resumed, part).load_state_dict(state)
        resumed.step(step)
    assert_same_bits(resumed.weights, straight.train(range(5, 11)).weights)


@pytest.mark.parametrize("spec", ["topk", "dgc", "powersgd:rank=1", "sign"])
@on_ranks(2)
def test_gradients_for_weights_that_have_been_replaced_never_land(spec):
    def train(edit):
        run = Run(Probe((40, 50), (40, 50)), spec, sgd={"momentum": 0})
        for step in range(5):
            run.exchange([noise((40, 50), step)] * 2)
        run.model([noise((40, 50))] * 2).backward()  # Discarded, as in a GAN.
        edit(run.net.weights[0].data)
        return [grad.any() for grad in run.exchange([torch.zeros(40, 50)] * 2)]

    assert train(lambda weight: weight.normal_(generator=torch.Generator())) == [False, True]
    assert train(lambda weight: weight.mul_(0.99)) == [True, True]


@on_ranks(2)
def test_a_mask_that_is_applied_after_every_step_replaces_nothing():
    run = Run(Probe((40, 50)), "topk:density=0.2", sgd={"momentum": 0})
    [weight], mask, delivered = run.net.weights, torch.zeros(40, 50), 0
    mask[0, 1] = 1
    for step in range(8):
        weight.data.mul_(mask)
        if step == 2:
            delivered = -run.state["residual/weights.0"]
        delivered = delivered + run.exchange([noise((40, 50), step, rank=0)])[0]
    given = sum(noise((40, 50), step, rank=0) for step in range(2, 8))
    torch.testing.assert_close(delivered + run.state["residual/weights.0"], given)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "spec", [*APART, "sparseloco:interval=4,exchange=alltoall", "demo", "dgc", "int4"]
)
@on_ranks(3)
def test_a_layer_that_goes_idle_stops_moving_and_later_trains_again(spec, dtype):
    size = (64, 64)
    run = Run(
        Probe(size, size).to(dtype), spec, sgd={"weight_decay": 0.1}, find_unused_parameters=True
    )

    def train(steps, *, both):
        for step in steps:
            grad = noise(size, step).to(dtype)
            run.exchange([grad, grad if both else None])
        run.wire.flush()
        return run.net.weights[1].detach().clone()

    before = train(range(10), both=True)
    assert torch.equal(train(range(10, 23), both=False), before)
    assert not torch.equal(train(range(23, 30), both=True), before)
    assert_ranks_agree(run.weights)
