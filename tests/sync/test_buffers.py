"""A compressed model's buffers hold what they would under stock DDP, for fewer bytes."""

import copy
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from support.models import Run, flat, loss_of, mlp, noise
from support.ranks import on_ranks

SUMMARY_BYTES = 32
TABLE_BYTES = 4 * 4096


class Buffered(nn.Module):
    """Notes its buffers as each forward pass finds them. They do not depend on its weights."""

    def __init__(self, *, with_norm=False):
        super().__init__()
        self.layers, self.seen = mlp(), []
        self.norm = nn.BatchNorm1d(48) if with_norm else nn.Identity()
        self.register_buffer("mask", torch.ones(256, 256).tril())
        self.register_buffer("table", noise(4096, rank=0))

    def forward(self, inputs):
        self.seen.append(flat(self.buffers()))
        return self.layers(self.norm(inputs))


def through_data_on_rank_0(net, step):
    if (dist.get_rank(), step) == (0, 5):
        net.table.data[7] *= -1


def on_the_last_rank(net, step):
    if dist.get_rank() == dist.get_world_size() - 1 and step % 3 == 2:
        net.table.numpy()[:] = net.table.flip(0).numpy()


def reassigned(net, step):
    if step in (2, 3, 4, 7):
        net.table = noise(4096 + step, step)


def added(net, step):
    if step == 4:
        net.register_buffer("late", noise(500))


def queued(net, step):
    net.table[step] = dist.get_rank() + step


def train(net, spec, edit, steps):
    run = Run(net, spec)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "DDP broadcasts")
        for step in range(steps):
            edit(net, step)
            run.step(step)
    return run


def assert_saw_the_same(net, stock):
    for seen, expected in zip(net.seen, stock.seen, strict=True):
        assert torch.equal(seen, expected)


@pytest.mark.parametrize(
    "edit", [through_data_on_rank_0, on_the_last_rank, reassigned, added, queued]
)
@on_ranks(3)
def test_every_forward_pass_finds_what_stock_ddp_gives(edit):
    for with_norm in (False, True):
        stock, net = Buffered(with_norm=with_norm), Buffered(with_norm=with_norm)
        train(stock, None, edit, 10)
        stats = train(net, "int8", edit, 10).wire.stats()
        assert_saw_the_same(net, stock)
        assert stats.buffer_bytes < net.mask.nbytes


@pytest.mark.parametrize("spec", ["int8", "thin"])
@on_ranks(2)
def test_constants_cost_one_summary_a_step_and_no_warning(spec):
    stats = Run(Buffered(), spec).train(5).wire.stats()
    bare = Run(mlp(), spec).train(5).wire.stats()
    assert stats.buffer_bytes == stats.bytes_sent - bare.bytes_sent == 5 * SUMMARY_BYTES
    assert stats.dense_bytes - bare.dense_bytes == 5 * (4 * 256 * 256 + TABLE_BYTES)


@on_ranks(2)
def test_a_buffer_that_changes_once_is_sent_once_without_a_warning():
    run = Run(Buffered(), "sign").train(3)
    run.net.table += dist.get_rank()
    assert TABLE_BYTES < run.train(5).wire.stats().buffer_bytes < TABLE_BYTES + 500


@on_ranks(2)
def test_a_buffer_that_comes_to_rest_stops_being_sent():
    run = train(Buffered(), "dense", queued, 6).train(6)
    before = run.wire.stats().buffer_bytes
    assert run.train(3).wire.stats().buffer_bytes - before == 3 * SUMMARY_BYTES


@on_ranks(2)
def test_batch_norm_is_seldom_compared():
    run = Run(nn.Sequential(nn.Linear(48, 256), nn.BatchNorm1d(256), nn.Linear(256, 48)), "dense")
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as comparing:
        run.train(30)
    assert 0 < comparing.call_count <= 6


@on_ranks(2)
def test_accumulation_evaluation_and_a_rank_that_joins_early():
    nets = Buffered(with_norm=True), Buffered(with_norm=True)
    for net, spec in zip(nets, (None, "int8"), strict=True):
        run = Run(net, spec)
        for mode in (run.model.no_sync, torch.no_grad, torch.inference_mode):
            run.step(0)
            net.table += dist.get_rank() + 1
            with mode():
                loss_of(run.model, 1)
        with run.model.join():
            for step in range(2 + 3 * dist.get_rank()):
                net.table += dist.get_rank() * (step == 3)
                run.step(step)
        run.step(0)
    assert_saw_the_same(*nets)


@on_ranks(2)
def test_a_copy_of_the_model_still_shares_its_buffers():
    model = copy.deepcopy(Run(Buffered(), "int8").train(1).model)
    model.module.table += dist.get_rank()
    loss_of(model, 0)
    assert torch.equal(model.module.table, noise(4096, rank=0))
