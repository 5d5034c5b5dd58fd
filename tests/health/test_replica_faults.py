"""Scripts whose replicas part. Each gets one warning, which names its own mistake."""

import contextlib
import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import thinwire
import thinwire.adapters.horovod.torch as hvd
from support.probed_weights import (
    alarms_for,
    alarms_of,
    batches,
    loss_of,
    model,
    readings_of,
    sgd,
    text_of,
    train,
)


def around_the_wrapper(rank):
    ddp = DDP(model())
    train(rank, ddp.module, sgd(ddp))


def around_a_compressed_wrapper(rank):
    ddp = DDP(model())
    thinwire.compress(ddp, "int8")
    train(rank, ddp.module, sgd(ddp))


def around_the_wrapper_later(rank):
    ddp = DDP(model())
    optimizer = sgd(ddp)
    train(rank, ddp, optimizer, steps=70)
    train(rank, ddp.module, optimizer)


def around_the_wrapper_and_evaluating(rank):
    ddp = DDP(model())
    gather = lambda _: dist.all_gather([*torch.empty(2, 64)], torch.ones(64))  # noqa: E731
    train(rank, ddp.module, sgd(ddp), after_step=gather)


def wrapper_dropped(rank):
    net = DDP(model()).module
    gc.collect()
    train(rank, net, sgd(net))


def never_wrapped(rank, steps=24):
    net = model()
    for param in net.parameters():
        dist.broadcast(param.data, 0)
    train(rank, net, sgd(net), steps, after_step=lambda _: dist.all_reduce(torch.ones(2)))


def steps_under_no_sync(rank, period=99):
    ddp = DDP(model())
    optimizer = sgd(ddp)
    for step, batch in batches(rank):
        with ddp.no_sync() if step % period else contextlib.nullcontext():
            loss_of(ddp, batch).backward()
        optimizer.step()
        optimizer.zero_grad()


def steps_while_accumulating(rank):
    steps_under_no_sync(rank, period=2)


def head_outside(rank):
    ddp, head = DDP(model()), nn.Linear(1, 1)
    thinwire.compress(ddp, "int8")
    train(rank, nn.Sequential(ddp, head), sgd(ddp, head))


def second_model_outside(rank):
    ddp, critic = DDP(model()), nn.Linear(1, 1)
    second = sgd(critic)
    train(rank, nn.Sequential(ddp, critic), sgd(ddp), after_step=lambda _: second.step())


def unfrozen_after_wrapping(rank):
    net = model()
    net[0].requires_grad_(False)
    ddp = DDP(net)
    train(
        rank,
        ddp,
        sgd(ddp),
        40,
        after_step=lambda step: net.requires_grad_(True) if step == 9 else None,
    )


def autograd_grad(rank):
    ddp = DDP(model())
    optimizer, params = sgd(ddp), [*ddp.parameters()]
    for _, batch in batches(rank):
        for param, grad in zip(
            params, torch.autograd.grad(loss_of(ddp, batch), params), strict=True
        ):
            param.grad = grad
        optimizer.step()


@pytest.mark.parametrize(
    ("script", "step", "words"),
    [
        (around_the_wrapper, 1, "model.module(x)"),
        (around_a_compressed_wrapper, 1, "around the compressed model"),
        (around_the_wrapper_later, 71, "model.module(x)"),
        (around_the_wrapper_and_evaluating, 1, "model.module(x)"),
        (wrapper_dropped, 1, "never wrapped"),
        (never_wrapped, 1, "never wrapped"),
        (steps_under_no_sync, 1, "under no_sync()"),
        (steps_while_accumulating, 1, "under no_sync()"),
        (head_outside, 1, "outside the wrapped model"),
        (second_model_outside, 1, "another model is wrapped"),
        (unfrozen_after_wrapping, 10, "0.weight"),
        (autograd_grad, 1, "torch.autograd.grad"),
    ],
)
def test_gradients_that_nothing_averages(script, step, words):
    [alarm] = alarms_of(script)
    assert (alarm.finding.id, alarm.step) == ("gradients-not-exchanged", step)
    assert words in text_of(alarm)


def test_a_long_job_is_told_once_local_sgd_would_have_averaged():
    readings = [
        each for each in readings_of(never_wrapped, 700) if "has_finished" not in each.facts
    ]
    assert not alarms_for([each for each in readings if each.step < 520])
    [alarm] = alarms_for(readings, has_ended=False)
    assert alarm.finding.id == "gradients-not-exchanged"


def horovod_without_broadcast(rank):
    hvd.init()
    net = model(seed=rank == 1)
    train(rank, net, hvd.DistributedOptimizer(sgd(net), net.named_parameters()))


def by_hand_without_broadcast(rank):
    net = model(seed=rank == 1)
    train(
        rank,
        net,
        sgd(net),
        before_step=lambda _: [dist.all_reduce(p.grad) for p in net.parameters()],
    )


def loaded_on_one_rank(rank):
    ddp = DDP(model())
    if rank == 1:
        ddp.module.load_state_dict(model(seed=5).state_dict())
    train(rank, ddp, sgd(ddp))


def scheduler_on_one_rank(rank):
    ddp = DDP(model())
    optimizer = torch.optim.AdamW(ddp.parameters(), lr=1e-5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10, 0.9)
    train(rank, ddp, optimizer, after_step=lambda _: rank == 1 and scheduler.step())


def skipped_on_one_rank(rank, method=None):
    ddp = DDP(model())
    if method:
        thinwire.compress(ddp, method)
    skips = {150: "skip"} if rank == 1 else {}
    train(rank, ddp, sgd(ddp, lr=1e-4), 200, before_step=skips.get)


def skipped_on_one_rank_while_compressing(rank):
    skipped_on_one_rank(rank, "int8")


def noise_on_one_rank(rank):
    ddp = DDP(model())
    noise = lambda step: rank == 1 and step > 5 and ddp.module[2].bias.grad.add_(0.1)  # noqa: E731
    train(rank, ddp, sgd(ddp), before_step=noise)


@pytest.mark.parametrize(
    ("script", "step", "words"),
    [
        (horovod_without_broadcast, 1, "hvd.broadcast_parameters"),
        (by_hand_without_broadcast, 1, "dist.broadcast"),
        (loaded_on_one_rank, 1, "load the same checkpoint"),
        (scheduler_on_one_rank, 12, "rank 1 had the learning rate 9e-06"),
        (skipped_on_one_rank, 160, "rank 1 had taken 158 steps"),
        (skipped_on_one_rank_while_compressing, 160, "skip optimizer.step()"),
        (noise_on_one_rank, 7, "agreed before step 6"),
    ],
)
def test_weights_that_part(script, step, words):
    [alarm] = alarms_of(script, ranks=3)
    assert (alarm.finding.id, alarm.rank, alarm.step) == ("ranks-diverged", 1, step)
    assert words in text_of(alarm)


def uneven_data(rank, *, broadcasts):
    hvd.init()
    optimizer = hvd.DistributedOptimizer(sgd(net := model()), net.named_parameters())
    for _ in range(3):
        train(rank, net, optimizer, 3 + rank)
        last = hvd.join()
        if broadcasts:
            hvd.broadcast_parameters(net.state_dict(), last)
            hvd.broadcast_optimizer_state(optimizer, last)


def test_the_advice_after_horovods_join_ends_the_warning():
    [alarm] = alarms_of(uneven_data, broadcasts=False)
    assert alarm.finding.id == "ranks-diverged"
    assert "`last = hvd.join()`" in alarm.finding.fix
    assert not alarms_of(uneven_data, broadcasts=True)
