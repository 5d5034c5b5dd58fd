"""A backward pass whose gradients the script throws away leaves no trace in later steps."""

import copy

import pytest
import torch
import torch.distributed as dist

import thinwire
from support.models import Probe, Run, assert_same_bits, flat, loss_of, mlp, noise
from support.network import Network
from support.ranks import on_ranks

WITH_STATE = ["int4", "topk", "dgc:density=0.05", "powersgd", "signum", "topk:scope=global"]
with_state = pytest.mark.parametrize("spec", WITH_STATE)


def misleading(model, step):
    return -1000 * loss_of(model, 100 + step)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("spec", [*WITH_STATE, "demo"])
@on_ranks(3)
def test_a_discriminator_trains_as_if_the_generators_passes_had_never_run(spec, set_to_none):
    run = Run(mlp(), spec)
    for step in range(6):
        run.optimizer.zero_grad(set_to_none)
        loss_of(run.model, step).backward()
        run.optimizer.step()
        misleading(run.model, step).backward()
    assert_same_bits(run.weights, Run(mlp(), spec).train(6).weights)


@pytest.mark.parametrize("spec", ["int4", "topk"])
@on_ranks(2)
def test_so_does_one_that_clips_its_gradients_and_clamps_its_weights(spec):
    def train(*, has_generator):
        run = Run(mlp(), spec)
        for step in range(6):
            for param in run.net.parameters():
                param.data.clamp_(-0.1, 0.1)
            run.optimizer.zero_grad()
            loss_of(run.model, step).backward()
            torch.nn.utils.clip_grad_norm_(run.net.parameters(), 1e-2)
            run.optimizer.step()
            if has_generator:
                misleading(run.model, step).backward()
        return run.weights

    assert_same_bits(train(has_generator=True), train(has_generator=False))


@with_state
@on_ranks(2)
def test_one_spike_that_is_skipped_after_several_passes_changes_nothing(spec):
    run = Run(mlp(), spec, gradient_as_bucket_view=True).train(5)
    run.optimizer.zero_grad()
    for step in range(3):
        misleading(run.model, step).backward()
    assert_same_bits(run.train(range(5, 9)).weights, Run(mlp(), spec).train(9).weights)


@pytest.mark.parametrize("passed", [True, False])
@on_ranks(2)
def test_a_dry_run_before_the_first_step_changes_nothing(passed):
    run = Run(mlp(), None)
    thinwire.compress(run.model, "topk", optimizer=run.optimizer if passed else None)
    misleading(run.model, 0).backward()
    assert_same_bits(run.train(4).weights, Run(mlp(), "topk").train(4).weights)


@on_ranks(2)
def test_a_step_with_a_closure_does_not_use_the_pass_before_it():
    run = Run(mlp(), "topk")
    for step in range(4):
        misleading(run.model, step).backward()
        run.optimizer.step(lambda n=step: (run.net.zero_grad(), loss_of(run.model, n).backward()))
    assert_same_bits(run.weights, Run(mlp(), "topk").train(4).weights)


@on_ranks(2)
def test_a_layer_whose_gradient_is_cancelled_before_the_step_gathers_nothing():
    run = Run(mlp(), "topk")
    for step in range(3):
        run.optimizer.zero_grad()
        loss_of(run.model, step).backward()
        run.net[4].weight.grad = None
        run.optimizer.step()
    assert not run.state["residual/4.weight"].any()
    assert run.state["residual/2.weight"].any()


@pytest.mark.parametrize("has_optimizer", [True, False])
@on_ranks(2)
def test_weights_that_are_updated_by_hand_keep_their_feedback(has_optimizer):
    run = Run(mlp(), None)
    thinwire.compress(run.model, "topk", optimizer=run.optimizer if has_optimizer else None)
    for step in range(6):
        run.net.zero_grad()
        loss_of(run.model, step).backward()
        for param in run.net.parameters():
            param.data.add_(param.grad, alpha=-0.1)
    assert_same_bits(run.weights, Run(mlp(), "topk", sgd={"momentum": 0}).train(6).weights)


def assert_nothing_is_lost(run, delivered, steps):
    given = sum(noise((40, 50), step, rank=0) for step in steps)
    torch.testing.assert_close(
        delivered + run.state["residual/weights.0"], given, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("spec", ["topk", "powersgd", "int4"])
@on_ranks(2)
def test_gradients_that_are_accumulated_by_hand_keep_their_feedback_from_the_second_step(spec):
    run = Run(Probe((40, 50)), spec)
    [weight], totals = run.net.weights, []
    for step in range(4):
        if step == 1:
            totals = [-run.state["residual/weights.0"]]
        totals.append(torch.zeros(40, 50))
        for part in range(3 * step, 3 * step + 3):
            weight.grad = None
            run.model([noise((40, 50), part, rank=0)]).backward()
            totals[-1] += weight.grad
        weight.grad = totals[-1].clone()
        run.optimizer.step()
    assert_nothing_is_lost(run, sum(totals), range(3, 12))


@on_ranks(2)
def test_a_script_that_turns_to_updates_by_hand_gets_its_feedback_back():
    run = Run(Probe((40, 50)), "topk")
    [weight], delivered = run.net.weights, 0
    run.exchange([noise((40, 50), rank=0)])
    for step in range(8):
        weight.grad = None
        if step == 2:
            with run.model.no_sync():
                run.model([torch.zeros(40, 50)]).backward()
            delivered = -run.state["residual/weights.0"]
        run.model([noise((40, 50), step, rank=0)]).backward()
        delivered = delivered + weight.grad
        weight.data.sub_(weight.grad, alpha=0.01)
    assert_nothing_is_lost(run, delivered, range(2, 8))


@on_ranks(2)
def test_a_result_of_zeros_is_not_taken_for_a_cleared_one():
    run = Run(Probe((40, 50)), "threshold:threshold=20")
    for step in range(4):
        run.model([noise((40, 50), step, rank=0)]).backward()
    assert_nothing_is_lost(run, run.net.weights[0].grad, range(4))


@on_ranks(2)
def test_gradients_that_are_only_read_keep_their_feedback():
    net = Probe((40, 50))
    wire = thinwire.compress(model := torch.nn.parallel.DistributedDataParallel(net), "topk")
    delivered = 0
    for step in range(4):
        net.zero_grad()
        model([noise((40, 50), step, rank=0)]).backward()
        delivered = delivered + net.weights[0].grad
    given = sum(noise((40, 50), step, rank=0) for step in range(4))
    torch.testing.assert_close(
        delivered + flat(wire.state_dict()["tensors"].values()).view(40, 50), given
    )


@with_state
@on_ranks(2)
def test_a_checkpoint_that_is_taken_between_the_pass_and_its_discarding_resumes_exactly(spec):
    def train(run, steps):
        for step in steps:
            run.step(step)
            misleading(run.model, step).backward()
        return run

    straight = train(Run(mlp(), spec), range(2))
    resumed = train(Run(mlp(), spec), range(2))
    for step in range(2, 5):
        earlier, resumed = resumed, Run(mlp(), spec)
        for part in ("net", "optimizer", "wire"):
            state = copy.deepcopy(getattr(earlier, part).state_dict())
            getattr(resumed, part).load_state_dict(state)
        train(resumed, [step])
    assert_same_bits(resumed.weights, train(straight, range(2, 5)).weights)


@on_ranks(2)
def test_a_rank_that_has_joined_does_not_take_the_others_steps_for_discards():
    run = Run(Probe((40, 50)), "topk", sgd={"lr": 1, "momentum": 0})
    expected = run.weights
    for epoch in range(2):
        with run.model.join():
            for step in range(1 + 3 * dist.get_rank()):
                run.exchange([noise((40, 50), 10 * epoch + step)])
        steps = [(10 * epoch + step, rank) for rank in range(2) for step in range(1 + 3 * rank)]
        expected = expected - sum(noise((40, 50), *each) for each in steps).flatten() / 2
    unsent = run.state["residual/weights.0"].flatten().clone()
    dist.all_reduce(unsent)
    torch.testing.assert_close(run.weights - unsent / 2, expected, atol=1e-4, rtol=0)


@on_ranks(2)
def test_under_auto_a_discarded_pass_leaves_the_residual_as_it_was():
    with Network(50):
        run = Run(mlp(width=256), "auto").train(6, lambda model, step: loss_of(model, step, 256))
        before = flat(run.state.values())
        (1000 * loss_of(run.model, 0, 256)).backward()
        run.optimizer.zero_grad()
        with run.model.no_sync():
            loss_of(run.model, 0, 256).backward()
    assert before.any()
    assert_same_bits(flat(run.state.values()), before)
