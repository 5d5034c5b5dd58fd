"""The two-stage exchange, and ranks that share machines."""

import copy
import functools
import math
import os
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from support.models import (
    ON_UPDATES,
    SMALL_BUCKETS,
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
from thinwire.comm.torch_internals import timeout_of
from thinwire.sync.params import ParamState
from thinwire.sync.reducers.slices import cut
from thinwire.sync.updates.lockstep.script_checks import ScriptChecks

SIZES = [(400, 330), (330,), (9, 7)]
IN_TWO_STAGES = ["int8", "int4", "sign", "topk:density=0.1", "dgc:density=0.1"]


@functools.cache
def group_for(layout):
    """A group keeps the layout that it was first used with. Each has threads that never rest."""
    return dist.new_group(timeout=timedelta(seconds=99))


@functools.cache
def own_pair():
    return [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][dist.get_rank() // 2]


def on_machines(names, net, spec, **options):
    """With the variables that a launcher would set."""
    name = names[dist.get_rank()]
    with mock.patch.dict(os.environ, GROUP_RANK=name, LOCAL_WORLD_SIZE=str(names.count(name))):
        return Run(net, spec, process_group=group_for(names), **options)


@pytest.mark.parametrize("spec", IN_TWO_STAGES)
@on_ranks(4)
def test_two_stages_are_chosen_halve_the_bytes_and_lose_nothing(spec):
    gathering = f"{spec}{',' if ':' in spec else ':'}exchange=allgather"
    run, gathered = (Run(Probe(*SIZES), each, sgd={"momentum": 0}) for each in (spec, gathering))
    given = delivered = 0
    for step in range(4):
        grads = [noise(size, step) for size in SIZES]
        gathered.exchange(grads)
        given, delivered = given + flat(grads), delivered + flat(run.exchange(grads))
    assert_ranks_agree(delivered)
    held = flat(tensor for key, tensor in run.state.items() if key.startswith("residual/"))
    torch.testing.assert_close(delivered, from_every_rank(given - held).mean(0), atol=2e-5, rtol=0)
    assert run.wire.stats().collective == "all-to-all"
    assert run.wire.stats().bytes_sent < 0.55 * gathered.wire.stats().bytes_sent


@pytest.mark.parametrize("names", ["abcd", "abcb"])
@pytest.mark.parametrize("spec", ["dense", "bf16", "int4"])
@on_ranks(4)
def test_large_shares_go_in_pairs_with_the_same_bits_and_past_the_scripts_messages(spec, names):
    def exchanged():
        run = on_machines(names, Probe(*sizes), spec, **SMALL_BUCKETS)
        return flat(flat(run.exchange([noise(size, step) for size in sizes])) for step in range(3))

    sizes, rank, letter = [(701, 503), (9, 7), (600, 555)], dist.get_rank(), torch.zeros(1)
    awaited = dist.irecv(letter, (rank - 1) % 4, group_for(names))
    with mock.patch.object(dist, "isend", wraps=dist.isend) as sends:
        in_pairs = exchanged()
    assert sends.called == (names.index(names[rank]) == rank)
    with mock.patch("thinwire.comm.channel._ONE_MESSAGE", math.inf):
        assert_same_bits(in_pairs, exchanged())
    dist.send(torch.ones(1), (rank + 1) % 4, group_for(names))
    awaited.wait()
    assert letter == 1


@on_ranks(4)
def test_a_payload_too_small_to_pay_for_a_second_trip_is_gathered():
    assert Run(mlp(), "dgc").wire.stats().collective == "all-gather"


@on_ranks(4)
def test_what_peers_send_to_an_owner_gets_no_second_momentum():
    staged = "dgc:density=0.999999,masking=false,exchange=alltoall"
    runs = [Run(mlp(), spec).train(8) for spec in (staged, "dense")]
    start = flat(mlp().parameters())
    assert (runs[0].weights - runs[1].weights).norm() < 0.01 * (runs[1].weights - start).norm()


@pytest.mark.parametrize("spec", ["int4", "dgc:density=0.1"])
@on_ranks(4)
def test_an_overflow_passes_both_stages_and_stays_out_of_the_state(spec):
    run = Run(Probe(*SIZES), spec)
    for culprit in range(4):
        grads = [noise(size, culprit) for size in SIZES]
        grads[0][200, 3] = math.inf if dist.get_rank() == culprit else 0
        run.optimizer.zero_grad()
        run.model(grads).backward()
        assert not run.net.weights[0].grad.isfinite().all()
        assert all(tensor.isfinite().all() for tensor in run.state.values())


@pytest.mark.parametrize("ranks", [3, 16, 256])
def test_slices_cover_the_model_evenly_and_stay_few(ranks):
    shapes = [(50257, 768), *[(768, 3072), (3072,), (768, 768), (768,)] * 12]
    params = [
        ParamState(str(n), torch.empty(shape, device="meta")) for n, shape in enumerate(shapes)
    ]
    slices, loads = cut(params, ranks), [0] * ranks
    for param, pieces in slices.items():
        edges = [0, *(piece.entries.stop for piece in pieces)]
        assert [piece.entries.start for piece in pieces] == edges[:-1]
        assert edges[-1] == param.numel
        for piece in pieces:
            loads[piece.owner] += piece.numel
    assert max(loads) < 1.15 * sum(loads) / ranks
    assert sum(map(len, slices.values())) < 10 * max(ranks, len(params))


@pytest.mark.parametrize(
    "spec",
    [
        *("dense", "fp16", "int4", "dgc:density=0.05,clip=0.05", "powersgd", "threshold", "qsgd"),
        *("sign:exchange=alltoall", "onebit:exchange=broadcast", "int8;*.bias=topk", *ON_UPDATES),
    ],
)
@on_ranks(4)
def test_two_machines_of_two_ranks_train_as_two_ranks_with_their_mean_gradients(spec):
    def loss(ranks):
        def of_step(model, step):
            grads = [sum(noise(s, step, r) * (1 / len(ranks)) for r in ranks) for s in sizes]
            return model(grads)

        return of_step

    def net():
        torch.manual_seed(0)
        return Probe(*sizes)

    sizes, rank = [(60, 70), (70,), (33, 50)], dist.get_rank()
    spec = spec.replace("*.bias", "*.1")
    options = {"optimizer": adamw if spec in ON_UPDATES else None, **SMALL_BUCKETS}
    machines = on_machines("abab", net(), spec, **options).train(7, loss([rank]))
    pair = Run(net(), spec, process_group=own_pair(), **options)
    with mock.patch.object(ScriptChecks, "is_regular", new=False):  # Machines never send early.
        pair.train(7, loss([rank % 2, rank % 2 + 2]))
    assert_same_bits(machines.weights, pair.weights)
    assert_ranks_agree(machines.shared)
    assert machines.wire.stats().bytes_sent == pair.wire.stats().bytes_sent


@pytest.mark.parametrize("names", ["aabb", "abcd"])
@on_ranks(4)
def test_a_parameter_that_only_some_ranks_use_still_arrives(names):
    def delivered(spec, steps):
        run = on_machines(names, Probe(*[SIZES[0]] * 2), spec, find_unused_parameters=True)
        grad = -torch.ones(SIZES[0])
        grads = [grad, grad if dist.get_rank() % 2 else None]
        return sum(run.exchange(grads)[1] for _ in range(steps)).mean() / (-0.5 * steps)

    assert delivered("topk:density=0.2", 40) > 0.85
    assert delivered("signsgd", 1) == 2


@pytest.mark.parametrize("spec", ["thin", "diloco:interval=2"])
@on_ranks(4)
def test_an_edit_on_any_of_a_machines_ranks_reaches_all(spec):
    run = on_machines("aaab", mlp(), spec, optimizer=adamw).train(4)
    run.optimizer.param_groups[0]["lr"] = 0
    if dist.get_rank() == 1:
        run.net[0].weight.data += 4
    expected = from_every_rank(run.net[0].weight.detach()).mean(0)
    assert_ranks_agree(run.train(8).shared)
    torch.testing.assert_close(run.net[0].weight.detach(), expected, atol=0.05, rtol=0)


@on_ranks(4)
def test_the_groups_that_thinwire_makes_keep_the_jobs_timeout():
    channel = on_machines("aabb", mlp(), "int8").wire.engine.context.channel
    limit = timeout_of(channel.members.group)
    assert timeout_of(channel._layout.within) == limit != dist.default_pg_timeout


@pytest.mark.parametrize("names", ["aaab", "abcb"])
@on_ranks(4)
def test_uneven_machines_still_give_the_mean_over_ranks(names):
    grads = [noise(size) for size in SIZES]
    expected = from_every_rank(flat(grads)).mean(0)
    for spec, tolerance in (("dense", 1e-6), ("int8", 0.05)):
        agreed = flat(on_machines(names, Probe(*SIZES), spec).exchange(grads))
        torch.testing.assert_close(agreed, expected, atol=tolerance, rtol=0)
        assert_ranks_agree(agreed)


@pytest.mark.parametrize("spec", ["int4", "thin:exchange=alltoall"])
@on_ranks(4)
def test_machines_resume_to_the_same_bits(spec):
    straight, resumed = (on_machines("aabc", mlp(), spec, optimizer=adamw) for _ in range(2))
    straight.train(3)
    for part in ("net", "optimizer", "wire"):
        getattr(resumed, part).load_state_dict(copy.deepcopy(getattr(straight, part).state_dict()))
    assert_same_bits(resumed.train(range(3, 7)).weights, straight.train(range(3, 7)).weights)
    assert resumed.wire.state_dict()["world_size"] == 4


@on_ranks(4)
def test_one_machine_or_the_switch_leaves_every_rank_its_own_party():
    plain = Run(mlp(), "sign").train(3, loss_of).weights
    assert_same_bits(on_machines("aaaa", mlp(), "sign").train(3).weights, plain)
    assert not torch.equal(on_machines("aabb", mlp(), "sign").train(3).weights, plain)
    with mock.patch.dict(os.environ, THINWIRE_HIERARCHY="0"):
        assert_same_bits(on_machines("aabb", mlp(), "sign").train(3).weights, plain)
