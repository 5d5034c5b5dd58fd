"""`lockstep` beside stock DDP with the same optimizer, on real ranks."""

import copy
import functools
import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import SGD, Adagrad, Adam, AdamW, Muon, RMSprop, Rprop

import thinwire
from support.models import (
    Probe,
    Run,
    adamw,
    assert_ranks_agree,
    assert_same_bits,
    from_every_rank,
    loss_of,
    mlp,
    noise,
)
from support.network import Network
from support.ranks import on_ranks
from thinwire.sync.updates.lockstep import plan

SHAPE = (96, 80)
OPTIMIZERS = {
    "adamw": functools.partial(AdamW, lr=0.01, weight_decay=0.1),
    "fused, maximising": functools.partial(AdamW, lr=0.01, fused=True, maximize=True),
    "adam with l2": functools.partial(Adam, lr=0.01, weight_decay=3.0),
    "rmsprop": functools.partial(RMSprop, lr=0.003),
    "rmsprop with momentum": functools.partial(RMSprop, lr=0.001, momentum=0.9),
    "sgd": functools.partial(SGD, lr=1e-3, momentum=0.9, weight_decay=0.1, nesterov=True),
    "adagrad": functools.partial(Adagrad, lr=0.05, lr_decay=0.01),
}
in_short_messages = functools.partial(mock.patch.object, plan, "_LEAST_ENTRIES_A_RANK", 1)


def beside_ddp(build, optimizer=adamw, **options):
    runs = []
    for spec in ("lockstep", None):
        torch.manual_seed(0)
        runs.append(Run(build(), spec, optimizer=optimizer, **options))
    return runs


def signal(step):
    """All ranks share its mean, and its rows differ in scale a thousandfold."""
    return (noise(SHAPE, rank=9).sign() + noise(SHAPE, step)) * torch.logspace(-2, 1, 96)[:, None]


def assert_moved_alike(ours, theirs, start):
    ours, theirs = ours - start, theirs - start
    reach = (ours @ theirs / (theirs @ theirs)).item()
    likeness = torch.cosine_similarity(ours, theirs, dim=0).item()
    # About ten steps of the hundred are still in the residual.
    assert 0.85 < reach < 1.05, reach
    assert likeness > 0.95, likeness


def follow(name):
    runs = beside_ddp(lambda: Probe(SHAPE, (80,)), OPTIMIZERS[name])
    for param in (param for run in runs for param in run.net.parameters()):
        param.data.sign_().mul_(2)  # Means by row and column cannot tell entries' decays apart.
    start = runs[0].weights
    for step in range(100):
        for run in runs:
            run.exchange([signal(step), signal(step)[-1]])
        assert_ranks_agree(runs[0].weights)
    assert_moved_alike(*(run.weights for run in runs), start)


@pytest.mark.parametrize("name", OPTIMIZERS)
@on_ranks(2)
def test_weights_go_where_the_optimizer_would_take_them(name):
    follow(name)


@on_ranks(3)
def test_they_do_so_in_two_stages_too():
    follow("adamw")
    follow("sgd")


@on_ranks(2)
def test_groups_schedules_and_decay_are_exact_where_there_is_no_gradient():
    def optimizer(params):
        first, second = params
        return AdamW([{"params": [first], "weight_decay": 0.5}, {"params": [second], "lr": 0.0}])

    runs = beside_ddp(lambda: Probe(SHAPE, SHAPE), optimizer)
    is_live = (noise(SHAPE, rank=5) > 0) & (torch.arange(96) > 3)[:, None]
    for run in runs:
        schedule = torch.optim.lr_scheduler.StepLR(run.optimizer, 3, 0.5)
        for step in range(10):
            run.exchange([signal(step) * is_live, signal(step)])
            schedule.step()
    ours, theirs = (run.net.weights for run in runs)
    assert_same_bits(ours[0][~is_live], theirs[0][~is_live])
    assert_same_bits(ours[1].data, theirs[1].data)


@on_ranks(3)
def test_unlike_ranks_reach_the_optimum_of_their_mean_loss():
    """Had each divided by its own moments, they would settle near the median of their targets."""
    rank = dist.get_rank()
    steepness = torch.where(torch.arange(96)[:, None] % 3 == rank, 8.0, 1.0)
    target = torch.full(SHAPE, [-1.0, 0.0, 1.0][rank])
    best = from_every_rank(steepness * target).sum(0) / 10
    run = Run(Probe(SHAPE), "lockstep", optimizer=adamw)
    run.net.weights[0].data.zero_()
    for step in range(240):
        run.optimizer.param_groups[0]["lr"] = 0.02 * (1 - step / 240)
        run.exchange([steepness * (run.net.weights[0].data - target)])
    for row in range(3):
        found = run.net.weights[0][row::3].mean().item()
        assert found == pytest.approx(best[row, 0].item(), abs=0.05), found


@on_ranks(3)
def test_the_norm_is_that_of_the_mean_gradient_on_every_rank():
    run = Run(mlp(), "lockstep", optimizer=adamw)
    for step in range(8):
        twin = Run(copy.deepcopy(run.net), None)
        norms = []
        for each in (run, twin):
            each.optimizer.zero_grad()
            for _ in range(1 + step % 2):
                (loss_of(each.model, step) * (1 + dist.get_rank())).backward()
            norms.append(nn.utils.clip_grad_norm_(each.net.parameters(), 0.01))
        run.optimizer.step()
        torch.testing.assert_close(from_every_rank(norms[0]), norms[0].expand(3))
        torch.testing.assert_close(*norms, rtol=0.15, atol=0)


@on_ranks(2)
def test_a_clipped_spike_does_no_more_than_under_ddp():
    with in_short_messages():
        runs = beside_ddp(lambda: Probe(SHAPE, SHAPE))
    start = runs[0].weights
    for step in range(90):
        for run in runs:
            run.optimizer.zero_grad()
            run.model([signal(step) * (-1e5 if step == 20 else 1)] * 2).backward()
            nn.utils.clip_grad_norm_(run.net.parameters(), 1.0)
            run.optimizer.step()
    assert_moved_alike(*(run.weights for run in runs), start)


@on_ranks(3)
def test_a_regular_script_sends_during_the_backward_pass():
    with in_short_messages():
        run = Run(mlp(), "lockstep", optimizer=adamw).train(5)
    sent = []
    run.net[0].weight.register_hook(lambda _: sent.append(run.wire.stats().bytes_sent))
    before = run.wire.stats().bytes_sent
    loss_of(run.model, 5).backward()
    after = run.wire.stats().bytes_sent
    run.optimizer.step()
    assert before < sent[0] < after == run.wire.stats().bytes_sent
    assert_ranks_agree(run.weights)


@on_ranks(2)
def test_a_discarded_pass_leaves_nothing_behind():
    runs = [Run(mlp(), "lockstep", optimizer=adamw).train(6) for _ in range(2)]
    for run, factor in zip(runs, (1, -1e4), strict=True):
        (loss_of(run.model, 99) * factor).backward()
        run.train(range(6, 12))
    assert_same_bits(*(run.weights for run in runs))


@pytest.mark.parametrize("spec", [None, "lockstep"])
@pytest.mark.parametrize("name", ["adamw", "rmsprop with momentum", "adagrad"])
@on_ranks(2)
def test_rank_0s_optimizer_state_alone_resumes_with_or_without_thinwire(name, spec):
    first, control = beside_ddp(lambda: Probe(SHAPE), OPTIMIZERS[name])
    for step in range(40):
        for run in (first, control):
            run.exchange([signal(step) * 10])
    saved = [copy.deepcopy(first.optimizer.state_dict())]
    assert saved[0]["state"][0].keys() == control.optimizer.state_dict()["state"][0].keys()
    dist.broadcast_object_list(saved)
    resumed = Run(copy.deepcopy(control.net), spec, optimizer=OPTIMIZERS[name])
    resumed.optimizer.load_state_dict(saved[0])
    start = control.weights
    for key in ("exp_avg", "momentum_buffer"):  # The saved state has no momentum.
        control.optimizer.state[control.net.weights[0]].get(key, start[:0]).zero_()
    # These are smaller, so that an optimizer which had lost its moments would go much further.
    for step in range(40, 140):
        for run in (resumed, control):
            run.exchange([signal(step) * 3])
    assert_moved_alike(resumed.weights, control.weights, start)
    assert resumed.optimizer.state_dict()["state"][0]["step"] == 140


@on_ranks(2)
def test_the_optimizer_has_its_moments_back_once_the_wrapper_is_gone():
    run = Run(mlp(), "lockstep", optimizer=adamw).train(5)
    assert not any(run.optimizer.state.values())
    assert sum(each.numel() for each in run.state.values()) < 1.3 * len(run.weights)
    del run.model, run.wire
    gc.collect()
    assert [int(each["step"]) for each in run.optimizer.state.values()] == [5] * 6


@on_ranks(2)
def test_a_new_optimizer_starts_afresh():
    run = Run(mlp(), "lockstep", optimizer=adamw).train(5)
    old, run.optimizer = run.optimizer, adamw(run.net.parameters())
    run.train(2)
    assert [each.state_dict()["state"][0]["step"] for each in (old, run.optimizer)] == [5, 2]
    for kind in (SGD, Rprop, AdamW):
        run.optimizer = kind(run.net.parameters(), 0.01)
        assert_ranks_agree(run.train(5).weights)


@on_ranks(3)
def test_a_parameter_that_one_rank_leaves_unused_is_stepped_on_all():
    with in_short_messages():
        runs = beside_ddp(lambda: Probe(*[SHAPE] * 4), find_unused_parameters=True)
    start = runs[0].weights
    for step in range(100):
        for run in runs:
            sometimes = signal(step) if step % 4 != dist.get_rank() else None
            assert run.exchange([None, signal(step), signal(step), sometimes])[0] is None
    assert_ranks_agree(runs[0].weights)
    assert_moved_alike(*(run.weights for run in runs), start)


@on_ranks(2)
def test_another_optimizer_beside_adamw_gets_the_mean_gradient():
    net = Probe(SHAPE, SHAPE)
    model = nn.parallel.DistributedDataParallel(net)
    optimizers = [AdamW([net.weights[0]]), Muon([net.weights[1]])]
    thinwire.compress(model, "lockstep", optimizer=optimizers)
    for step in range(6):
        net.zero_grad()
        model([noise(SHAPE, step)] * 2).backward()
        mean = from_every_rank(noise(SHAPE, step)).mean(0)
        torch.testing.assert_close(net.weights[1].grad, mean, atol=0.03, rtol=0)
        for optimizer in optimizers:
            optimizer.step()
    assert_ranks_agree(torch.cat([*net.parameters()]).data)


def hooked(params):
    optimizer = AdamW(params)
    optimizer.register_step_pre_hook(lambda *_: None)
    return optimizer


UNSUPPORTED = {
    "Rprop": Rprop,
    r"Adam\(amsgrad=True\)": functools.partial(Adam, amsgrad=True),
    "AdamW with a step pre-hook": hooked,
    "AdamW in float64": AdamW,
}


@pytest.mark.parametrize("name", UNSUPPORTED)
@on_ranks(2)
def test_an_optimizer_whose_steps_it_cannot_take_is_refused_by_name(name):
    net = mlp().double() if "64" in name else mlp()
    with pytest.raises(thinwire.UsageError, match=f"not with {name}; use 'auto'"):
        Run(net, "lockstep", optimizer=UNSUPPORTED[name])


def add_a_penalty(net):
    net[0].weight.grad.data.add_(net[0].weight.data.sign(), alpha=1e-3)


def prune_by_gradient(net):
    net[0].weight.data.mul_(1 - 0.01 * (net[0].weight.grad > 0))


def train_with(edit, run, steps):
    for step in range(steps):
        run.optimizer.zero_grad()
        loss_of(run.model, step, run.net[0].in_features).backward()
        edit(run.net)
        run.optimizer.step()


EDITS = [(add_a_penalty, "does more to its gradients"), (prune_by_gradient, "weights differ")]


@pytest.mark.parametrize(("edit", "reason"), EDITS)
@on_ranks(2)
def test_a_script_that_needs_the_mean_gradient_is_told(edit, reason):
    with pytest.warns(UserWarning, match=reason):
        train_with(edit, Run(mlp(), "lockstep", optimizer=adamw), 4)


@pytest.mark.parametrize(("edit", "reason"), EDITS)
@on_ranks(2)
def test_auto_leaves_it_for_such_a_script(edit, reason):
    with Network(50, may_guess=True) as network:
        train_with(edit, run := Run(mlp(width=256), "auto", optimizer=adamw), 16)
    assert "switches to lockstep" in network.lines[0]
    assert reason in network.lines[1]
    assert run.wire.stats().method == "int4"
    assert_ranks_agree(run.weights)


@on_ranks(3)
def test_auto_hands_the_moments_over_in_both_directions():
    with Network(0.001) as network:
        runs = []
        for spec in ("auto", None):
            torch.manual_seed(0)
            runs.append(Run(Probe(SHAPE, (768, 256)), spec, optimizer=adamw))
        start, used = runs[0].weights, []
        for step in range(90):
            network.seconds = 50 if 10 < step < 50 else 0.001
            grads = [signal(step), noise((768, 256), rank=9).sign() + noise((768, 256), step)]
            for run in runs:
                run.exchange(grads)
            used.append(runs[0].wire.stats().method)
    assert [used[0], used[40], used[-1]] == ["dense", "lockstep", "dense"]
    assert_ranks_agree(runs[0].weights)
    assert_moved_alike(*(run.weights for run in runs), start)
    assert runs[0].optimizer.state_dict()["state"][0]["step"] == 90


@pytest.mark.parametrize("ratio", [115, 420])
@on_ranks(3)
def test_it_sends_what_its_plan_says_and_reaches_its_ratio(ratio):
    shapes = [(1024, 1024), (1024,), (512, 1024)]
    run = Run(Probe(*shapes), f"lockstep:ratio={ratio}", optimizer=adamw)
    grads = [noise(shape) for shape in shapes]
    for _ in range(40):
        run.exchange(grads)
    stats, traffic = run.wire.stats(), run.wire.engine.strategy.traffic()
    assert stats.bytes_sent / 40 == pytest.approx(traffic.payload, rel=0.12)
    assert ratio <= stats.dense_bytes / 40 / traffic.bytes < 1.1 * ratio


def wide_loss(model, step):
    return loss_of(model, step, 256)


@on_ranks(2)
def test_auto_switches_within_a_closure_as_lightning_runs_it():
    with Network(50, may_guess=True) as network:
        run, used = Run(mlp(width=256), "auto", optimizer=adamw), []
        for step in range(24):
            network.seconds = 0.001 if 5 < step < 14 else 50
            run.optimizer.zero_grad()
            run.optimizer.step(lambda step=step: wide_loss(run.model, step).backward())
            assert_ranks_agree(run.weights)
            used.append(run.wire.stats().method)
    assert [used[0], used[14], used[-1]] == ["lockstep", "dense", "lockstep"]


@pytest.mark.parametrize("kind", [AdamW, SGD])
@on_ranks(2)
def test_a_fused_optimizer_keeps_its_state_through_an_overflow(kind):
    runs = []
    for is_fused in (True, False):
        scaler = torch.amp.GradScaler("cpu")
        run = Run(mlp(), "lockstep", optimizer=functools.partial(kind, lr=0.01, fused=is_fused))
        for step in range(10):
            run.optimizer.zero_grad()
            scaler.scale(loss_of(run.model, step) * (torch.inf if step == 7 else 1)).backward()
            scaler.step(run.optimizer)
            scaler.update()
        runs.append(run)
    torch.testing.assert_close(*(run.weights for run in runs))


@on_ranks(2)
def test_passes_that_ddp_would_add_up_leave_the_ranks_alike():
    run = Run(mlp(), "lockstep", optimizer=adamw).train(2)
    loss = loss_of(run.model, 2)
    with run.model.no_sync():
        loss = loss + loss_of(run.model, 3)
    loss.backward()
    run.net[0].weight.abs().sum().backward()
    run.optimizer.step()
    assert run.wire.stats().steps == 3
    assert_ranks_agree(run.weights)


@on_ranks(2)
def test_auto_leaves_within_an_accumulation_and_after_a_parameter_has_fallen_idle():
    with Network(50, may_guess=True) as network:
        run = Run(Probe((768, 256), SHAPE), "auto", optimizer=adamw, find_unused_parameters=True)
        for step in range(6):
            network.seconds = 50 if step < 1 else 0.001
            run.optimizer.zero_grad()
            for part in range(5):
                run.model([noise((768, 256), part), None if step > 1 else signal(part)]).backward()
            run.optimizer.step()
    assert run.wire.stats().method == "dense"
    assert_ranks_agree(run.weights)


@on_ranks(2)
def test_ranks_see_one_norm_with_a_zero_gradient_or_an_odd_layout():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 16, 1), nn.Conv2d(16, 16, 3, groups=16))
    run = Run(net, "lockstep", optimizer=adamw)
    for factor in (1, 4, 0):
        run.optimizer.zero_grad()
        outputs = run.model(noise((2, 4, 4, 3)).permute(0, 3, 1, 2))
        (outputs.square().sum() * (factor if dist.get_rank() else 1)).backward()
        norm = nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        torch.testing.assert_close(from_every_rank(norm), norm.expand(2))
        run.optimizer.step()
    assert run.wire.engine.strategy.rules[0].objection() is None


@on_ranks(2)
def test_a_step_that_only_some_ranks_take_is_an_error():
    run = Run(mlp(), "lockstep", optimizer=adamw).train(5)
    loss_of(run.model, 5).backward()
    if dist.get_rank():
        run.optimizer.step()
    with pytest.raises(thinwire.UsageError, match="some ranks skipped"):
        run.train(2)


@on_ranks(2)
def test_the_optimizers_state_can_be_read_copied_and_reset():
    run = Run(mlp(), "lockstep", optimizer=adamw)
    fresh = copy.deepcopy(run.optimizer.state_dict())
    run.train(5)
    assert run.optimizer.state[run.net[0].weight]["exp_avg_sq"].shape == (48, 48)
    assert copy.deepcopy(run.optimizer).state_dict()["state"][0]["step"] == 5
    run.optimizer.load_state_dict(fresh)
    weights = run.weights
    run.step(0, lambda model, step: loss_of(model, step) * 0)
    assert run.optimizer.state_dict()["state"][0]["step"] == 1
    assert_same_bits(run.weights, weights)


@on_ranks(2)
def test_a_new_wrapper_takes_over_from_one_that_is_still_alive():
    run = Run(mlp(), "lockstep", optimizer=adamw).train(5)
    old, run.model = run.model, nn.parallel.DistributedDataParallel(run.net)
    thinwire.compress(run.model, "lockstep", optimizer=run.optimizer)
    run.train(3)
    del old
    gc.collect()
    assert run.train(1).optimizer.state_dict()["state"][0]["step"] == 9


@on_ranks(2)
def test_auto_leaves_it_to_optimizers_that_take_turns():
    with Network(50, may_guess=True) as network:
        run = Run(mlp(width=256), "auto", optimizer=adamw)
        optimizers = [run.optimizer, adamw(run.net.parameters())]
        for step in range(8):
            run.optimizer = optimizers[step % 2]
            run.step(step, wide_loss)
    assert "take turns" in network.lines[1]
    assert run.wire.stats().method == "int4"
    assert_ranks_agree(run.weights)
