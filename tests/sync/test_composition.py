"""Memories, collectives, votes, global top-k, and methods by name."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import thinwire
from support.models import (
    SMALL_BUCKETS,
    Probe,
    Run,
    assert_ranks_agree,
    assert_same_bits,
    flat,
    from_every_rank,
    mlp,
    noise,
)
from support.ranks import on_ranks
from thinwire import methods
from thinwire.sync.methods.spec import parse_method

SIZE = (40, 50)


def majority(values):
    return torch.where(torch.where(from_every_rank(values) < 0, -1, 1).sum(0) < 0, -1.0, 1.0)


@pytest.mark.parametrize("name", ["randomk", "threshold", "signum", "qsgd", "topk", "dgc", "fp16"])
@on_ranks(3)
def test_a_broadcast_gives_what_a_gather_gives(name):
    gathered, broadcast = (
        Run(mlp(), f"{name}:exchange={way}", **SMALL_BUCKETS).train(3)
        for way in ("allgather", "broadcast")
    )
    assert_same_bits(gathered.weights, broadcast.weights)
    assert broadcast.wire.stats().bytes_sent == gathered.wire.stats().bytes_sent
    assert broadcast.wire.stats().collective == "broadcast"


@on_ranks(3)
def test_randomk_is_all_reduced_without_its_positions():
    summed, gathered = (
        Run(Probe(SIZE), spec) for spec in ("randomk", "randomk:exchange=allgather")
    )
    assert_close(summed.exchange([noise(SIZE)]), gathered.exchange([noise(SIZE)]))
    assert summed.wire.stats().collective == "all-reduce"
    assert summed.wire.stats().ratio == pytest.approx(1 / 0.3, rel=0.01)


@pytest.mark.parametrize("name", ["qsgd", "terngrad", "natural"])
@on_ranks(3)
def test_all_to_all_is_right_on_average_for_two_thirds_of_the_bytes(name):
    sizes = [(96, 128), (5,)]
    sliced, gathered = (Run(Probe(*sizes), spec) for spec in (f"{name}:exchange=alltoall", name))
    # Without tails, which terngrad would clip.
    grads = [noise(size, rank=0).sign() * (1 + dist.get_rank()) for size in sizes]
    mean = sum(flat(sliced.exchange(grads)) for _ in range(50)) / 50
    exact = from_every_rank(flat(grads)).mean(0)
    assert (mean - exact).norm() < 0.06 * exact.norm()
    assert (mean / exact).mean() == pytest.approx(1, abs=0.003)
    gathered.exchange(grads)
    assert sliced.wire.stats().ratio == pytest.approx(1.5 * gathered.wire.stats().ratio, rel=0.05)


def check_votes():
    plain, running = Run(Probe(SIZE), "signsgd"), Run(Probe(SIZE), "signum:momentum=0.75")
    mean = noise(SIZE, 0)
    for step in range(4):
        grad = noise(SIZE, step)
        mean = 0.75 * mean + 0.25 * grad if step else mean
        assert torch.equal(plain.exchange([grad])[0], majority(grad))
        assert torch.equal(running.exchange([grad])[0], majority(mean))
    assert_close(running.state["momentum/weights.0"], mean)
    holed = noise(SIZE) * (torch.arange(2000).view(SIZE) < 100 + 2000 * (dist.get_rank() == 0))
    assert torch.equal(plain.exchange([holed])[0], majority(holed))
    for run in (plain, running):
        with run.model.join():
            for _ in range(30 if dist.get_rank() == 0 else 0):
                last = run.exchange([-torch.ones(SIZE)])[0].clone()
        assert dist.get_rank() or (last == -1).all(), "ranks that have joined abstain"


@on_ranks(2)
def test_a_tied_vote_is_positive_unless_ties_alternate():
    check_votes()
    run, opposed = Run(Probe(()), "signum:ties=alternate"), torch.tensor(dist.get_rank() - 0.5)
    assert [run.exchange([opposed])[0].item() for _ in range(3)] == [1, -1, 1]


@on_ranks(3)
def test_signs_are_a_majority_vote():
    check_votes()


@pytest.mark.parametrize(
    "spec",
    ["signsgd", "terngrad", "randomk:unbiased=true", "threshold:gamma=2", "powersgd:memory=none"],
)
@on_ranks(2)
def test_a_result_left_in_the_gradient_is_not_compressed_again(spec):
    run, apart, total = Run(Probe(SIZE), spec), Run(Probe(SIZE), spec), 0
    for step in range(4):
        run.model([noise(SIZE, step)]).backward()
        total = total + apart.exchange([noise(SIZE, step)])[0]
    assert_close(run.net.weights[0].grad, total, atol=1e-3, rtol=0)


@on_ranks(3)
def test_terngrad_clips_only_once_all_to_all():
    grad = noise((300, 200), rank=0) * (noise((300, 200), 1, rank=0) > 2)
    specs = ("terngrad", "terngrad:exchange=alltoall")
    once, sliced = ((Run(Probe(grad.shape), s).exchange([grad])[0] * grad).sum() for s in specs)
    assert sliced / once == pytest.approx(1, abs=0.05)


@on_ranks(2)
def test_the_residual_follows_beta_and_gamma():
    run, residual = Run(Probe(SIZE), "threshold:threshold=1,beta=0.5,gamma=2"), 0
    for step in range(3):
        total = 0.5 * residual + 2 * noise(SIZE, step)
        residual = total * (total.abs() < 1)
        assert_close(
            run.exchange([noise(SIZE, step)])[0], from_every_rank(total - residual).mean(0)
        )


@on_ranks(2)
def test_efsignsgd_applies_its_rate_from_the_first_step_and_averages():
    run, error = Run(Probe(SIZE), "efsignsgd:lr=0.25"), 0
    for step in range(3):
        total = error + 0.25 * noise(SIZE, step)
        sent = total.abs().mean() * total.sign()
        error = total - sent
        assert_close(run.exchange([noise(SIZE, step)])[0], from_every_rank(sent).mean(0) / 0.25)
    assert_close(run.state["residual/weights.0"], error)


@pytest.mark.parametrize("name", ["topk", "int4", "onebit", "powersgd"])
@on_ranks(2)
def test_without_a_memory_nothing_is_carried_over(name):
    sizes = [SIZE, (70, 60)]
    run, fresh = Run(Probe(*sizes), f"{name}:memory=none"), Run(Probe(*sizes), name)
    grads = [noise(size) for size in sizes]
    assert_same_bits(flat(run.exchange(grads)), flat(fresh.exchange(grads)))
    assert not flat(run.exchange([torch.zeros(size) for size in sizes])).any()
    assert not any(key.startswith("residual") for key in run.state)


@pytest.mark.parametrize("spec", ["terngrad:", "qsgd:levels=1,", "randomk:unbiased=true,"])
@on_ranks(2)
def test_a_residual_that_could_grow_for_ever_is_refused(spec):
    with pytest.raises(thinwire.UsageError, match=r"on 0\.weight its squared error can be"):
        Run(mlp(), f"{spec}memory=residual")
    assert Run(mlp(), f"{spec}memory=residual,beta=0.1").train(3).weights.isfinite().all()


@on_ranks(2)
def test_top_k_by_matrix_by_tensor_and_over_the_model():
    sizes = [SIZE, (100,), SIZE]
    grads = [noise(size, at, rank=0) * (1 + at) ** 2 for at, size in enumerate(sizes)]
    counts = {}
    for scope in ("matrix", "tensor", "global"):
        agreed = Run(Probe(*sizes), f"topk:density=0.1,scope={scope}").exchange(grads)
        counts[scope] = [int(each.count_nonzero()) for each in agreed]
    assert counts["matrix"] == [200, pytest.approx(100, abs=3), 200]
    assert counts["tensor"] == [200, 10, 200]
    assert {*flat(agreed).nonzero().flatten().tolist()} == {
        *flat(grads).abs().topk(410)[1].tolist()
    }


@on_ranks(2)
def test_global_top_k_keeps_an_unused_parameters_backlog():
    run = Run(Probe(SIZE, SIZE), "topk:scope=global", find_unused_parameters=True)
    run.exchange([noise(SIZE), noise(SIZE, 1)])
    backlog = run.state["residual/weights.1"].clone()
    run.exchange([noise(SIZE) / 100, None])
    assert torch.equal(run.state["residual/weights.1"], backlog)


@on_ranks(3)
def test_each_parameter_gets_what_its_own_method_would_give():
    rules = {"*": "dgc:density=0.05", "*.[01]": "qsgd", "*.[12]": methods.PowerSGD(), "*3": "dense"}
    specs = ["qsgd", "qsgd", "powersgd", "dense", "dgc:density=0.05"]
    mixed, apart = Run(Probe(*[SIZE] * 5), rules), [Run(Probe(*[SIZE] * 5), s) for s in specs]
    for step in range(3):
        grads = [noise(SIZE, 5 * step + at) for at in range(5)]
        for at, (agreed, run) in enumerate(zip(mixed.exchange(grads), apart, strict=True)):
            assert_same_bits(agreed, run.exchange(grads)[at])
    stats = mixed.wire.stats()
    assert (stats.method, stats.collective) == ("mixed", "mixed")
    assert parse_method(stats.spec) == parse_method(rules)
    with pytest.raises(thinwire.UsageError, match="the state is from"):
        Run(Probe(*[SIZE] * 5), rules | {"*3": "natural"}).wire.load_state_dict(
            mixed.wire.state_dict()
        )
    Run(Probe(*[SIZE] * 5), stats.spec).wire.load_state_dict(copy.deepcopy(mixed.wire.state_dict()))


@on_ranks(2)
def test_dgcs_clip_covers_the_parameters_of_other_methods():
    run = Run(Probe(SIZE, SIZE), "dgc:clip=1;*.1=dense")
    agreed = run.exchange([noise(SIZE, rank=0)] * 2)[1]
    assert agreed.norm() == pytest.approx(0.5)
    with pytest.raises(thinwire.UsageError, match="give it one value"):
        Run(Probe(SIZE, SIZE), "dgc:clip=1;*.1=dgc:clip=2")


@on_ranks(2)
def test_patterns_that_miss():
    with pytest.warns(thinwire.ThinwireWarning, match="left for '\\*.baas'; names look like 0.w"):
        assert_ranks_agree(Run(mlp(), "int4; *.baas = dense").train(2).weights)
    with pytest.raises(thinwire.UsageError, match=r"no pattern matches 0\.weight"):
        Run(mlp(), {"*.bias": "dense"})
