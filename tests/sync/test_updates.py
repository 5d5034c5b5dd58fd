"""Methods that act on the optimizer's updates, through real DDP."""

import copy
import io
import math
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import thinwire
from support.buffers import with_changing_buffer
from support.models import (
    APART,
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
from support.ranks import on_ranks, shorten_timeout
from thinwire.sync.frontends import ddp as ddp_frontend

every_method = pytest.mark.parametrize("spec", ON_UPDATES)
training_apart = pytest.mark.parametrize("spec", APART)
COUNTING_PASSES = [*APART, "lockstep"]
"""Their intervals or their random draws go by backward passes, and not by steps."""
PLAIN_SGD = {"lr": 1.0, "momentum": 0}


def start(spec, net=None, **options):
    return Run(mlp() if net is None else net, spec, optimizer=adamw, **options)


def differ(tensor):
    first, *others = from_every_rank(tensor)
    return not all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("spec", [*ON_UPDATES, "diloco", "sparseloco", "onebit-adam"])
@on_ranks(2)
def test_it_learns(spec):
    run = start(spec, mlp(depth=1))
    before = loss_of(run.net, 0)
    run.train(180)
    with run.wire.synced():
        assert loss_of(run.net, 0) < before / (2 if spec == "sparseloco" else 5)


@every_method
@on_ranks(3)
def test_shared_weights_have_the_same_bits_whatever_the_buckets(spec):
    plain, small = start(spec).train(7), start(spec, **SMALL_BUCKETS).train(7)
    assert_ranks_agree(plain.shared)
    assert_same_bits(small.shared, plain.shared)
    assert differ(plain.weights) == (spec in APART)
    assert not torch.equal(plain.shared, flat(mlp().parameters()))
    assert 1 < plain.wire.stats().ratio < 1000


@pytest.mark.parametrize("order", [("net", "wire"), ("wire", "net")])
@every_method
@on_ranks(3)
def test_resuming_at_any_step_from_the_shared_weights_gives_the_same_bits(spec, order):
    straight = start(spec).train(9)
    resumed = start(spec)
    for step in range(9):
        with resumed.wire.synced():
            parts = {part: getattr(resumed, part).state_dict() for part in ("optimizer", *order)}
            parts = copy.deepcopy(parts)
        resumed = start(spec)
        for part, state in parts.items():
            getattr(resumed, part).load_state_dict(state)
        resumed.step(step)
    assert_same_bits(resumed.weights, straight.weights)
    assert_same_bits(resumed.shared, straight.shared)
    assert resumed.wire.stats().steps == 9
    assert resumed.wire.stats().bytes_sent == pytest.approx(straight.wire.stats().bytes_sent, abs=9)


@training_apart
@on_ranks(2)
def test_synced_never_communicates_and_leaves_no_trace(spec):
    watched = start(spec)
    for step in range(7):
        watched.step(step)
        if dist.get_rank() == 0:
            with watched.wire.synced(), watched.wire.synced():
                watched.wire.state_dict()
    assert_same_bits(watched.weights, start(spec).train(7).weights)
    loss_of(watched.model, 0).backward()
    with watched.wire.synced():
        for action in (watched.optimizer.step, watched.wire.flush):
            with pytest.raises(thinwire.UsageError, match="cannot run within"):
                action()


@every_method
@on_ranks(3)
def test_flush_leaves_one_model_and_training_goes_on(spec):
    run = start(spec).train(7)
    run.wire.flush()
    assert_ranks_agree(run.weights)
    assert_same_bits(run.weights, run.shared)
    sent = run.wire.stats().bytes_sent
    run.wire.flush()
    assert run.wire.stats().bytes_sent == sent
    assert_ranks_agree(run.train(5).shared)


@pytest.mark.parametrize("passed", [True, False])
@every_method
@on_ranks(2)
def test_all_ranks_skip_the_step_that_overflowed_on_one(spec, passed):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**10)
    run = start(spec, scaler=scaler if passed else None)
    for step, factor in [(0, 1), (1, 1), (2, 1), (3, math.inf), (3, 1), (4, 1), (5, 1)]:
        run.optimizer.zero_grad()
        scaler.scale(loss_of(run.model, step) * (factor if dist.get_rank() else 1)).backward()
        scaler.step(run.optimizer)
        scaler.update()
    assert scaler.get_scale() == 2.0**9
    plain = start(spec).train(3)
    if spec in COUNTING_PASSES:
        loss_of(plain.model, 3).backward()
    assert_same_bits(run.shared, plain.train(range(3, 6)).shared)


@every_method
@on_ranks(2)
def test_a_nan_in_one_ranks_step_reaches_every_rank(spec):
    run = start(spec).train(3)
    run.step(3, lambda model, step: loss_of(model, step) * (math.nan if dist.get_rank() else 1))
    assert run.train(5).shared.isnan().any()


@pytest.mark.parametrize("spec", [each for each in ON_UPDATES if "onebit" not in each])
@on_ranks(2)
def test_accumulation_under_no_sync_and_closures_count_as_one_step(spec):
    def halves(model, step):
        return loss_of(model, step) / 2

    plain, quiet, loud, closed = (start(spec) for _ in range(4))
    for step in range(6):
        with quiet.model.no_sync():
            halves(quiet.model, step).backward()
        halves(loud.model, step).backward()
        for run in (quiet, loud):
            halves(run.model, step).backward()
            run.optimizer.step()
            run.optimizer.zero_grad()
        closed.optimizer.zero_grad()
        closed.optimizer.step(lambda step=step: loss_of(closed.model, step).backward())
    plain.train(6)
    assert_same_bits(quiet.shared, plain.shared)
    assert_same_bits(closed.shared, plain.shared)
    assert (loud.wire.stats().bytes_sent > plain.wire.stats().bytes_sent) == (
        spec in COUNTING_PASSES
    )
    assert_ranks_agree(loud.shared)


@every_method
@on_ranks(2)
def test_odd_shapes_layouts_types_and_unused_parameters(spec):
    sizes = [(0,), (), (3,), (1, 1), (129, 67), (8, 4, 3, 3), (70, 5), (40,)]
    net = Probe(*sizes)
    net.weights[5].data = net.weights[5].data.contiguous(memory_format=torch.channels_last)
    net.weights[6].data = net.weights[6].data.bfloat16()
    run = start(spec, net, find_unused_parameters=True)
    before = [param.detach().clone() for param in net.parameters()]
    for step in range(12):
        grads = [noise(size, rank=0).sign() + 0.1 * noise(size, step) for size in sizes]
        run.exchange([*grads[:-1], None])
    run.wire.flush()
    assert_ranks_agree(run.weights)
    for size, old, new in list(zip(sizes, before, net.parameters(), strict=True))[1:-1]:
        assert ((old - new) * noise(size, rank=0).sign()).sum() > 0, size
    assert torch.equal(before[-1], net.weights[-1])


@pytest.mark.parametrize("spec", APART[1:4])
@on_ranks(2)
def test_going_around_the_reducer_changes_nothing(spec):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            x = self[1](self[0](x))
            for layer in list(self)[2:]:
                x = checkpoint(layer, x, use_reentrant=True)
            return x

    class Opaque(nn.Sequential):
        def forward(self, x):
            return SimpleNamespace(float=super().forward(x).float)

    direct, compiled = start(spec), start(spec)
    with mock.patch.object(ddp_frontend, "split_among", wraps=ddp_frontend.split_among) as reduced:
        runs = [
            start(spec, kind(*mlp())).train(7) for kind in (nn.Sequential, Checkpointed, Opaque)
        ]
        assert not reduced.called
        direct.model = direct.model.forward
        direct.train(7)
        assert reduced.called
    compiled.model = torch.compile(compiled.model, backend="eager")
    for run in (*runs, compiled.train(7), start(spec, static_graph=True).train(7)):
        assert_same_bits(run.weights, direct.weights)
        assert run.wire.stats() == direct.wire.stats()


@training_apart
@on_ranks(2)
def test_several_optimizers_may_step_at_their_own_times(spec):
    net = mlp()
    model = nn.parallel.DistributedDataParallel(net)
    often, seldom = adamw(net[0].parameters()), adamw(net[2:].parameters())
    wire = thinwire.compress(model, spec, optimizer=[often, seldom])
    for step in range(15):
        loss_of(model, step).backward()
        for optimizer in [often, seldom][: 1 + (step % 3 == 0)]:
            optimizer.step()
            optimizer.zero_grad()
    with wire.synced():
        assert_ranks_agree(flat(net.parameters()))
        assert not torch.equal(net[4].weight, mlp()[4].weight)


@training_apart
@on_ranks(2)
def test_weights_that_the_model_loads_become_the_shared_ones(spec):
    trained = start("dense").train(5).net
    late = start(spec).train(3)
    late.model.module.load_state_dict(trained.state_dict())
    assert_same_bits(late.shared, flat(trained.parameters()))
    late.optimizer.param_groups[0]["lr"] = 0
    torch.testing.assert_close(late.train(6).shared, flat(trained.parameters()))


@training_apart
@on_ranks(2)
def test_all_ranks_may_load_what_rank_0_saved_in_whole_or_in_part(spec):
    run = start(spec).train(3)
    dist.broadcast_object_list(saved := [run.net.state_dict()])
    run.net.load_state_dict(copy.deepcopy(saved[0]))
    assert_same_bits(run.shared, flat(saved[0].values()))
    run.train(3).net[0].load_state_dict(mlp()[0].state_dict())
    loss_of(run.model, 0).backward()
    assert_ranks_agree(run.shared)
    assert_same_bits(run.shared[: 48 * 49], flat(mlp()[0].parameters()))


@on_ranks(2)
def test_a_rank_that_loads_alone_is_told_so():
    run = start("thin", process_group=dist.new_group()).train(3)
    if dist.get_rank() == 1:
        run.net.load_state_dict(mlp().state_dict())
        shorten_timeout(run.model.process_group, 0.05)
        with pytest.raises(
            thinwire.UsageError, match=r"rank 0 gave no .* on every rank or on none"
        ):
            run.step(3)
    dist.barrier()


@training_apart
@on_ranks(2)
def test_weights_that_are_edited_after_a_flush_or_moved_in_memory_are_followed(spec):
    run = start(spec).train(3)
    for param in run.net.parameters():
        param.data = param.data.clone()
    assert torch.equal(run.train(2).state["local/0.weight"], run.net[0].weight)
    run.wire.flush()
    nn.init.zeros_(run.net[0].weight)
    assert not run.shared[: 48 * 48].any()
    loss_of(run.model, 0).backward()
    assert not run.shared[: 48 * 48].any()


@on_ranks(2)
def test_a_flush_just_after_dilocos_round_sends_and_moves_nothing():
    run = start("diloco:interval=3").train(6)
    before, sent = run.weights, run.wire.stats().bytes_sent
    run.wire.flush()
    assert_same_bits(run.weights, before)
    assert run.wire.stats().bytes_sent == sent


@every_method
@on_ranks(2)
def test_an_optimizer_that_is_built_later_is_heard_too(spec):
    runs = [start(spec) for _ in range(2)]
    runs[0].optimizer = adamw(runs[0].net.parameters())
    assert_same_bits(*(run.train(7).shared for run in runs))


@every_method
@on_ranks(2)
def test_a_script_may_skip_a_step_whose_gradient_is_not_finite(spec):
    run = start(spec)
    for step in range(16):
        run.optimizer.zero_grad()
        is_spoilt = step > 3 and step % 3 == dist.get_rank()
        loss = loss_of(run.model, step)
        (loss * (math.nan if is_spoilt else 1)).backward()
        if nn.utils.clip_grad_norm_(run.net.parameters(), 1.0).isfinite():
            run.optimizer.step()
        dist.all_reduce(loss.detach())  # As for a log.
    run.wire.flush()
    assert run.weights.isfinite().all()
    assert_ranks_agree(run.weights)


@training_apart
@on_ranks(2)
def test_ranks_that_load_different_weights_meet_again(spec):
    run = start(spec).train(3)
    run.net.load_state_dict({k: noise(v.shape) / 9 for k, v in run.net.state_dict().items()})
    assert_ranks_agree(run.train(5).shared)


@training_apart
@on_ranks(2)
def test_one_rank_may_try_other_weights_and_copy_or_pickle_the_model(spec):
    run = start(spec).train(3)
    if dist.get_rank() == 0:
        torch.save(run.net, file := io.BytesIO())
        assert b"thinwire" not in file.getvalue()
        backup = copy.deepcopy(run.net)
        backup.load_state_dict(run.net.state_dict())
        run.net.load_state_dict(mlp().state_dict())
        run.net.load_state_dict(backup.state_dict())
    assert_same_bits(run.train(range(3, 7)).weights, start(spec).train(7).weights)


@training_apart
@on_ranks(2)
def test_a_parameter_that_was_frozen_keeps_its_weights_when_state_is_loaded(spec):
    net = mlp()
    net[0].requires_grad_(False)
    first = start(spec, net).train(3)
    state, weights = copy.deepcopy(first.wire.state_dict()), first.weights
    second = start(spec, net.requires_grad_())
    second.wire.load_state_dict(state)
    assert_same_bits(second.weights, weights)
    assert_ranks_agree(second.train(6).shared)


@pytest.mark.parametrize("exchange", ["allgather", "alltoall"])
@on_ranks(3)
def test_without_decay_thin_loses_nothing_on_the_way_through_a_flush_or_to_other_ranks(exchange):
    sizes = [(90, 70), (70,), (33, 5)]
    run = Run(Probe(*sizes), f"thin:exchange={exchange},outer_lr=1,beta=1", sgd=PLAIN_SGD)
    expected = run.weights
    for step in range(8):
        grads = [noise(size, step) for size in sizes]
        run.exchange(grads)
        expected = expected - from_every_rank(flat(grads)).mean(0)
    assert (run.shared - expected).abs().max() > 1

    states = [None] * 3
    dist.all_gather_object(states, run.wire.state_dict())
    tensors = run.wire.resharded(iter(states), 3)["tensors"]
    names = [name for name, _ in run.net.named_parameters()]
    merged = flat(tensors[f"local/{name}"] for name in names)
    torch.testing.assert_close(merged, expected, atol=1e-4, rtol=0)

    run.wire.engine.strategy.rules[0].flush(exactly=True)
    torch.testing.assert_close(run.weights, expected, atol=1e-4, rtol=0)


@on_ranks(2)
def test_thin_sends_a_hundredth_and_the_same_in_every_step():
    run, sent = start("thin", mlp(depth=2, width=256)), []
    for step in range(6):
        run.step(step, lambda model, step: loss_of(model, step, 256))
        sent.append(run.wire.stats().bytes_sent)
    assert sent == [sent[0] * steps for steps in range(1, 7)]
    assert run.wire.stats().ratio > 110


@pytest.mark.parametrize("spec", ["thin", "thin:exchange=alltoall,density=0.3,interval=3"])
@on_ranks(3)
def test_the_reference_kernels_give_thin_the_same_bits(spec):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("THINWIRE_KERNELS", "reference")
        run = start(spec)
    assert_same_bits(run.train(7).weights, start(spec).train(7).weights)


@on_ranks(2)
def test_diloco_is_nesterov_sgd_on_the_mean_change():
    run = Run(Probe((9, 7)), "diloco:interval=3", sgd=PLAIN_SGD)
    outer_weights = run.net.weights[0].detach().clone()
    outer = torch.optim.SGD([outer_weights], lr=0.7, momentum=0.9, nesterov=True)
    for first in range(0, 12, 3):
        grads = [noise((9, 7), step) for step in range(first, first + 3)]
        for grad in grads:
            run.exchange([grad])
        outer_weights.grad = from_every_rank(sum(grads)).mean(0)
        outer.step()
        torch.testing.assert_close(run.net.weights[0].detach(), outer_weights)


@on_ranks(2)
def test_streaming_diloco_sends_fragments_in_turn_and_mixes_them_in_late():
    spec = "diloco:interval=4,fragments=2,overlap=1,mix=0.25,outer_lr=1,momentum=0"
    run = Run(Probe((8,), (8,)), spec, sgd=PLAIN_SGD)
    begun, own = run.weights.view(2, 8), noise(8)
    mean = from_every_rank(own).mean(0)
    moved = []
    for _ in range(5):
        run.exchange([-own, -own])
        moved.append(run.shared.view(2, 8) - begun)
        if len(moved) == 3:
            torch.testing.assert_close(run.weights[:8] - begun[0], 0.25 * 3 * own + 0.75 * 2 * mean)
    times = torch.tensor([[0, 0], [0, 0], [2, 0], [2, 0], [2, 4]])
    torch.testing.assert_close(torch.stack(moved), times[..., None] * mean)


@on_ranks(2)
def test_sparseloco_applies_the_mean_of_what_leaves_each_decayed_residual():
    run = Run(Probe((128, 64)), "sparseloco:interval=2,beta=0.5", sgd=PLAIN_SGD)
    residual = 0
    for first in (0, 2):
        before, grads = run.weights, [noise((128, 64), step) for step in (first, first + 1)]
        for grad in grads:
            run.exchange([grad])
        offered, residual = 0.5 * residual - sum(grads), run.state["residual/weights.0"].clone()
        sent = (offered - residual).flatten()
        assert (sent.abs() > 1e-4).view(2, -1).sum(dim=1).tolist() == [128, 128]
        torch.testing.assert_close(run.weights - before, from_every_rank(sent).mean(0))
    assert run.wire.stats().bytes_sent == 2 * (20 + 256 * 14 // 8)


@on_ranks(2)
def test_demo_steps_by_the_sign_of_the_largest_cosines():
    waves = torch.cos(math.pi / 64 * torch.arange(64)[:, None] * (torch.arange(64) + 0.5))
    both, own = waves[3, :, None] * waves[5], waves[9 + dist.get_rank(), :, None] * waves[2]
    run = Run(Probe((64, 64)), "demo:k=2", sgd={"lr": 0.1, "weight_decay": 0.5})
    before, faint = run.weights, 1e-3 * noise((64, 64))
    run.exchange([both + own + faint])
    # A coefficient is averaged over the ranks that sent it, so all three count alike.
    agreed = (both + from_every_rank(own).sum(0)).flatten()
    clear = agreed.abs() > 0.05
    torch.testing.assert_close(run.weights[clear], (0.95 * before - 0.1 * agreed.sign())[clear])
    assert run.state["residual/weights.0"].norm() < 0.01 * (0.1 * (both + own)).norm()
    assert not run.optimizer.state


@on_ranks(3)
def test_onebit_adam_is_adam_and_then_freezes_its_variance():
    def loss(model, step):
        return model([noise((40, 50), step) * (torch.arange(50) > 0)])

    runs = [start(spec, Probe((40, 50))) for spec in ("onebit-adam:freeze_step=4", "dense")]
    runs[1].net.load_state_dict(runs[0].net.state_dict())
    run, dense = (each.train(4, loss) for each in runs)
    assert_same_bits(run.weights, dense.weights)

    state, sent = run.optimizer.state[run.net.weights[0]], run.wire.stats().bytes_sent
    variance, before = state["exp_avg_sq"].clone(), run.weights
    run.train(range(4, 5), loss)
    assert_ranks_agree(state["exp_avg"])
    assert torch.equal(state["exp_avg_sq"], variance)
    assert not state["exp_avg"][:, 0].any()
    assert len(state["exp_avg"][:, 1:].abs().unique()) <= 3
    direction = state["exp_avg"] / ((variance / (1 - 0.999**4)).sqrt() + 1e-8)
    torch.testing.assert_close(run.weights, before - 0.01 * direction.flatten())
    assert run.wire.stats().bytes_sent - sent < sent / 4 / 15


@on_ranks(2)
def test_what_cannot_work_is_refused_by_name():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def compress(spec, optimizer):
        model = nn.parallel.DistributedDataParallel(mlp())
        thinwire.compress(model, spec, optimizer=optimizer(model.module))

    for spec, optimizer, complaint in [
        ("thin", lambda net: None, "knows no optimizer that holds 0.weight"),
        ("demo", lambda net: adamw(net[:2].parameters()), "holds 2.weight"),
        ("onebit-adam", lambda net: torch.optim.SGD(net.parameters()), "AdamW, not SGD"),
        ("onebit-adam", lambda net: torch.optim.Adam(net.parameters(), amsgrad=True), "amsgrad"),
        ("thin", lambda net: ZeroRedundancyOptimizer(net.parameters(), torch.optim.Adam), "Zero"),
        ("thin;*.bias=dense", lambda net: None, "thin takes the whole model"),
        ("int4;*.bias=auto", lambda net: None, "auto takes the whole model"),
        ("diloco:interval=2,overlap=3", lambda net: None, "overlap must be at most the interval"),
    ]:
        with pytest.raises(thinwire.UsageError, match=complaint):
            compress(spec, optimizer)

    run = start("thin")
    with pytest.raises(thinwire.UsageError, match=r"cannot work with join\(\)"), run.model.join():
        run.step(0)


@on_ranks(2)
def test_buffers_are_weighed_against_the_usual_step_and_not_a_silent_one():
    def warns(entries):
        net = with_changing_buffer(mlp(), entries)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            start("diloco:interval=4", net).train(5)
        return any("bytes of buffers" in str(each.message) for each in caught)

    assert (warns(10), warns(10_000)) == (False, True)
