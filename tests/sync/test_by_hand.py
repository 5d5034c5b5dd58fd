"""A script that all-reduces its own gradients is told what to change, and the advice works."""

import os
import re
import runpy
import textwrap
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import thinwire
from support.models import Run, flat, loss_of, mlp, noise
from support.ranks import on_ranks
from thinwire.sync.by_hand.copies import gradients_in
from thinwire.sync.by_hand.watch import watch

SCRIPT = """\
import torch, torch.distributed as dist, thinwire
from torch.distributed import all_reduce
from support.models import loss_of, mlp, noise
net, world = mlp(), dist.get_world_size()
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
wire = thinwire.compress(net, "dense", optimizer=optimizer)
def mean(tensor): dist.all_reduce(tensor); return tensor.div_(world)
for step in range(10):
    optimizer.zero_grad()
    loss = loss_of(net, step)
    loss.backward()
{}
    torch.nn.utils.clip_grad_norm_(net.parameters(), 0.1)
    for metric in (loss.detach(), noise(48), torch.ones(48, 48), noise(3 * 49 * 48).abs()):
        mean(metric)
    optimizer.step()
"""

WAYS = {
    "each": """
        for p in net.parameters():
            if p.grad is not None:
                all_reduce(p.grad.data)
                p.grad.data /= world
        """,
    "average": "for p in net.parameters(): dist.all_reduce(p.grad, dist.ReduceOp.AVG)",
    "helper": "for p in net.parameters(): p.grad = mean(p.grad.half()).float()",
    "flattened": """
        packed = torch.cat([p.grad.flatten() for p in net.parameters()])
        dist.all_reduce(packed)
        packed /= world
        for p, part in zip(net.parameters(), packed.split([48 * 48, 48] * 3)):
            p.grad.copy_(part.view_as(p))
        """,
    "coalesced": """
        every = [p.grad for p in net.parameters()]
        dist.all_reduce_coalesced(every)
        torch._foreach_div_(every, world)
        """,
    "async": """
        works = []
        for p in net.parameters():
            works.append(dist.all_reduce(p.grad, async_op=True))
        for work in works:
            work.wait()
        for p in net.parameters():
            p.grad.div_(world)
        """,
    "group": """
        if world > 1:
            for p in net.parameters():
                dist.group.WORLD.allreduce([p.grad.div_(world)]).wait()
        """,
}


def execute(source, folder):
    """Return the script's variables, and thinwire's warnings."""
    file = folder / f"train{dist.get_rank()}.py"
    file.write_text(source)
    with warnings.catch_warnings(record=True, category=thinwire.ThinwireWarning) as caught:
        warnings.simplefilter("always", thinwire.ThinwireWarning)
        names = runpy.run_path(str(file))
    ours = [str(each.message) for each in caught if each.category is thinwire.ThinwireWarning]
    return names, ours


@pytest.mark.parametrize("way", WAYS)
@on_ranks(2)
def test_an_all_reduce_that_was_left_in_is_named_once_with_its_lines(way, tmp_path):
    lines = textwrap.indent(textwrap.dedent(WAYS[way]).strip(), "    ")
    _, (message,) = execute(SCRIPT.format(lines), tmp_path)
    assert "all-reduces a compressed model's gradients by hand" in message
    assert re.findall(r"^    \S+\.py:(\d+): (.*)", message, re.MULTILINE) == [
        (str(number), line) for number, line in enumerate(lines.splitlines(), 12)
    ]


@on_ranks(2)
def test_losses_and_metrics_are_let_be_and_the_watch_ends(tmp_path):
    watch.stop()
    stock = dict(vars(dist.ProcessGroup))
    names, said = execute(SCRIPT.format(""), tmp_path)
    assert not said
    assert dict(vars(dist.ProcessGroup)) == stock
    assert names["wire"].stats().steps == 10


@on_ranks(2)
def test_a_script_without_an_optimizer_is_told_too(tmp_path):
    source = SCRIPT.format("    " + WAYS["average"]).replace(", optimizer=optimizer", "")
    watch.stop()
    with mock.patch.dict(os.environ, LOCAL_RANK=str(dist.get_rank())):
        _, said = execute(source.replace("optimizer.step()", "pass"), tmp_path)
    watch.stop()
    assert len(said) == (dist.get_rank() == 0)


@on_ranks(2)
def test_the_exchange_of_a_wire_is_not_taken_for_the_scripts():
    watch.start()
    Run(mlp(), "dense").train(8)  # A warning would be an error.


def step_with(after_backward, **ddp):
    """A warning of thinwire's would be an error."""
    watch.stop()
    run = Run(mlp(), "dense", **ddp)
    watch.start(run.wire)
    loss_of(run.model, 0).backward()
    after_backward(run.net[0].weight.grad)
    run.optimizer.step()
    watch.stop()


@pytest.mark.parametrize("replicas_span_job", [False, True])
@on_ranks(2)
def test_a_sum_among_other_ranks_than_the_replicas_is_let_be(replicas_span_job):
    alone, _ = dist.new_subgroups(1)
    replicas, others = (None, alone) if replicas_span_job else (alone, None)
    step_with(lambda grad: dist.all_reduce(grad, group=others), process_group=replicas)


@on_ranks(2)
def test_a_buffer_may_be_freed_before_the_step():
    def reduce_and_free(_):
        dist.all_reduce(buffer := noise(4096))
        buffer.untyped_storage().resize_(0)

    step_with(reduce_and_free)


@on_ranks(2)
def test_the_compiler_does_not_trace_the_watch():
    @torch.compile(backend="eager")
    def reduce(_):
        dist.all_reduce(torch.ones(20), async_op=True).wait()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step_with(reduce)
    assert not [each for each in caught if "Dynamo" in str(each.message)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_copy_is_found_at_any_place_and_scale_and_nothing_else_is(dtype):
    for seed in range(10):
        torch.manual_seed(seed)
        net = torch.nn.Sequential(torch.nn.Linear(20, 30), torch.nn.ReLU(), torch.nn.Linear(30, 3))
        (net(torch.randn(8, 20)) + 5).square().mean().backward()
        params = list(net.parameters())
        packed = torch.cat([torch.tensor([900.0, 64.0]), flat(p.grad for p in params[::-1]) / 3])
        assert gradients_in(packed.to(dtype), params)
        for other in (
            packed[torch.randperm(len(packed))],
            flat(params),
            packed * 0,
            packed.abs()[:9],
        ):
            assert not gradients_in(other.to(dtype), params)
