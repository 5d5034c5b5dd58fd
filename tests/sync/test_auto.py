"""`auto`'s choices and switches, on real ranks. Only the clock's readings are scripted."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import thinwire
from support.models import (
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
from support.network import Network
from support.ranks import on_ranks
from thinwire.sync.auto import chooser, forecast, ladder
from thinwire.sync.auto.link import probe
from thinwire.sync.exchange import Training
from thinwire.sync.setup import attach_alone

WIDTH = 256
DENSE_BYTES = 4 * 3 * WIDTH * (WIDTH + 1)


def wide(optimizer=None, **options):
    return Run(mlp(width=WIDTH), "auto", optimizer=optimizer, **options)


def wide_loss(model, step):
    return loss_of(model, step, WIDTH)


@pytest.mark.parametrize(
    ("seconds", "with_sgd", "with_adamw"),
    [
        (0.05, "dense", "dense"),
        (0.17, "bf16:memory=none", "bf16:memory=none"),
        (0.3, "int8", "int8"),
        (0.7, "int4", "int4"),
        (5, "dgc:density=0.01,", "thin"),
        (50, "dgc:density=0.001,", "thin"),
    ],
)
@on_ranks(2)
def test_it_takes_the_gentlest_method_that_hides_the_link(seconds, with_sgd, with_adamw):
    for optimizer, expected in ((None, with_sgd), (adamw, with_adamw)):
        with Network(seconds) as network:
            run = wide(optimizer).train(22, wide_loss)
        stats = run.wire.stats()
        assert stats.chosen.startswith(expected)
        assert (stats.spec, stats.method) == ("auto", expected.partition(":")[0])
        [line] = network.lines
        assert f" {stats.method}" in line
        assert "at step 3: a step computes for 2,000 ms" in line
        assert_ranks_agree(run.shared)


@on_ranks(2)
def test_round_trips_count_and_only_thin_can_hide_them():
    with Network(0.01, hop=0.2):
        runs = [wide(optimizer).train(5, wide_loss) for optimizer in (None, adamw)]
    assert [run.wire.stats().method for run in runs] == ["dense", "thin"]


@on_ranks(2)
def test_one_rank_that_is_short_of_memory_limits_all():
    with Network(50, free=2**40 if dist.get_rank() == 0 else DENSE_BYTES) as network:
        assert wide(adamw).train(5, wide_loss).wire.stats().chosen == "bf16:memory=none"
    assert "thin would take" in network.lines[0]
    assert "over half of the free memory" in network.lines[0]


@on_ranks(2)
def test_it_is_the_default_and_says_when_the_optimizer_would_help():
    with Network(50) as network:
        run = Run(mlp(width=WIDTH), None)
        wire = thinwire.compress(run.model)
        run.train(5, wide_loss)
    assert wire.stats().method == "int4"
    assert "Faster methods need optimizer=" in network.lines[0]


@on_ranks(2)
def test_under_the_launchers_flag_ranks_keep_the_same_weights():
    with Network(50) as network:
        run = Run(mlp(width=WIDTH), None, optimizer=adamw)
        wire = attach_alone(run.model, "auto", Training([run.optimizer], discovered=True))
        assert_ranks_agree(run.train(14, wide_loss).weights)
    assert wire.stats().method == "int4"
    assert "thin would take 2,0" in network.lines[0]
    assert "--compress uses it only if you name it" in network.lines[0]


@on_ranks(2)
def test_a_script_that_clips_gets_no_dgc_and_one_that_joins_no_thin():
    with Network(50):
        clipped, joined = wide(), wide(adamw)
        for step in range(5):
            wide_loss(clipped.model, step).backward()
            nn.utils.clip_grad_norm_(clipped.net.parameters(), 1e-3)
            clipped.optimizer.step()
            clipped.optimizer.zero_grad()
        with joined.model.join():
            joined.train(6 + 8 * dist.get_rank(), wide_loss)
    assert [run.wire.stats().method for run in (clipped, joined)] == ["topk", "int4"]


@on_ranks(2)
def test_a_fused_sgd_that_unscales_for_itself_is_not_taken_to_clip():
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
    with Network(50):
        run = wide(sgd={"fused": True}, scaler=scaler)
        for step in range(5):
            run.optimizer.zero_grad()
            scaler.scale(wide_loss(run.model, step)).backward()
            scaler.step(run.optimizer)
            scaler.update()
    assert run.wire.stats().method == "dgc"


@on_ranks(2)
def test_figures_that_are_read_late_as_on_a_gpu_lead_to_the_same_switches():
    def train():
        with Network(0.05) as network:
            run = wide().train(5, wide_loss)
            network.seconds = 0.7
            run.train(range(5, 14), wide_loss)
        assert run.wire.stats().method == "int4"
        return run.weights

    at_once = train()
    with mock.patch.dict(chooser._LAG, cpu=4):
        assert_same_bits(train(), at_once)


@pytest.mark.parametrize("sgd", [{}, {"nesterov": True}, {"fused": True}, {"momentum": 0}], ids=str)
@on_ranks(3)
def test_no_gradient_is_lost_or_applied_twice_as_the_link_changes(sgd):
    sizes, rate = [(3 * WIDTH, WIDTH), (3 * WIDTH,)], 0.01
    settings = {"lr": rate, "momentum": 0.5} | sgd
    # Masking drops momentum on purpose, so without it the sum must come out exactly.
    unmasked = {
        spec: ladder.Rung(thinwire.methods.DGC(density=rung.method.density, masking=False), 2, 8)
        for spec, rung in ladder.RUNGS.items()
        if spec.startswith("dgc")
    }
    build = thinwire.methods.DGC._exchange
    patch = mock.patch.object(
        thinwire.methods.DGC, "_exchange", lambda dgc, site: build(unmasked[str(dgc)].method, site)
    )
    with patch, Network(0.5) as network:
        run = Run(Probe(*sizes), "auto", sgd=settings)
        expected, used = run.weights, []
        for step in range(84):
            network.seconds = {8: 50, 16: 3, 24: 0.15, 32: 0.001}.get(step, network.seconds)
            grads = [noise(size, step) * (step < 36) for size in sizes]
            run.exchange(grads)
            mean = from_every_rank(flat(grads)).mean(0)
            expected = expected - rate / (1 - settings["momentum"]) * mean
            used.append(run.wire.stats().method)
            assert_ranks_agree(run.weights)
    assert [used[step] for step in (2, 3, 11, 19, 27, 35)] == [
        *("dense", "int4", "dgc", "dgc", "int8", "dense")
    ]
    torch.testing.assert_close(run.weights, expected, atol=2e-5, rtol=0)
    assert not run.state


@on_ranks(3)
def test_ranks_reunite_when_thin_is_no_longer_needed():
    with Network(50) as network:
        run = wide(adamw).train(10, wide_loss)
        assert not torch.equal(run.weights, run.shared)
        network.seconds = 0.15
        run.train(range(10, 20), wide_loss)
    assert run.wire.stats().method == "int8"
    assert_ranks_agree(run.weights)
    assert_ranks_agree(flat(state["exp_avg_sq"] for state in run.optimizer.state.values()))
    assert len(network.lines) == 2


@pytest.mark.parametrize("optimizer", [None, adamw])
@on_ranks(3)
def test_the_choice_and_its_backlog_resume_to_the_same_bits(optimizer):
    with Network(0.5) as network:
        straight = wide(optimizer).train(8, wide_loss)
        network.seconds = 50
        straight.train(range(8, 14), wide_loss)
        assert any(key.startswith("backlog/") for key in straight.state)
        resumed = wide(optimizer)
        for part in ("net", "optimizer", "wire"):
            state = copy.deepcopy(getattr(straight, part).state_dict())
            getattr(resumed, part).load_state_dict(state)
        assert resumed.wire.stats().chosen == straight.wire.stats().chosen != "dense"
        for run in (straight, resumed):
            run.train(range(14, 30), wide_loss)
    assert_same_bits(resumed.weights, straight.weights)
    assert len(network.lines) == 2


@on_ranks(2)
def test_a_job_on_dgc_can_go_back_to_an_earlier_checkpoint():
    with Network(0.001) as network:
        run = wide(sgd={"fused": True}).train(5, wide_loss)
        state = copy.deepcopy(run.wire.state_dict())
        network.seconds = 50
        assert run.train(10, wide_loss).wire.stats().method == "dgc"
        run.wire.load_state_dict(state)
        assert run.train(2, wide_loss).wire.stats().method == "dense"
    assert_ranks_agree(run.weights)


@pytest.mark.parametrize("clips", [False, True])
@on_ranks(2)
def test_a_closure_changes_nothing_across_switches(clips):
    def train(step_with):
        with Network(5) as network:
            run = wide()
            for step in range(14):
                network.seconds = 5 if step < 8 else 50

                def closure(step=step):
                    wide_loss(run.model, step).backward()
                    nn.utils.clip_grad_norm_(run.net.parameters(), 1e-3 if clips else 1e9)

                step_with(run.optimizer, closure)
                run.optimizer.zero_grad()
        assert run.wire.stats().chosen.startswith(f"{'topk' if clips else 'dgc'}:density=0.001")
        return run.weights

    plain = train(lambda optimizer, closure: (closure(), optimizer.step()))
    assert_same_bits(train(lambda optimizer, closure: optimizer.step(closure)), plain)


@on_ranks(2)
def test_thin_gives_way_to_a_join_that_comes_later():
    with Network(50) as network:
        run = wide(adamw).train(6, wide_loss)
        with run.model.join():
            run.train(3 + dist.get_rank(), wide_loss)
    assert "switches to int4 at step 6: thin cannot work with join()" in network.lines[1]
    assert_ranks_agree(run.weights)


@on_ranks(2)
def test_backlogs_that_only_some_ranks_hold_are_shared_out():
    with Network(0.5) as network:
        run = Run(Probe((768, WIDTH), (768, 4)), "auto", find_unused_parameters=True)
        for step in range(30):
            network.seconds = 0.5 if step < 8 else 0.001
            is_used = dist.get_rank() == 0 or step < 8
            run.exchange([noise((768, WIDTH), step), noise((768, 4), step) if is_used else None])
    dist.all_gather_object(states := [None, None], run.wire.state_dict())
    merged = run.wire._resharded(iter(states), 2)["tensors"]
    assert torch.equal(merged["backlog/weights.1"], states[1]["tensors"]["backlog/weights.1"] / 2)


@on_ranks(2)
def test_a_refused_state_leaves_the_choice_as_it_was():
    with Network(50) as network:
        state = copy.deepcopy(wide(adamw).train(5, wide_loss).wire.state_dict())
        network.seconds = 0.3
        run, twin = (wide(adamw).train(5, wide_loss) for _ in range(2))
        del state["tensors"]["shared/0.weight"]
        with pytest.raises(thinwire.UsageError, match=r"lacks 'shared/0\.weight'"):
            run.wire.load_state_dict(state)
        state["progress"]["chosen"] = "int2"
        with pytest.raises(thinwire.UsageError, match="upgrade thinwire"):
            run.wire.load_state_dict(state)
        assert_same_bits(*(each.train(3, wide_loss).weights for each in (run, twin)))


@on_ranks(3)
def test_the_real_measurements_give_all_ranks_one_choice():
    run = wide(adamw).train(12, wide_loss)
    link, seconds = probe(run.wire._site)
    assert min(link.rate, link.hop, seconds) > 0
    assert_ranks_agree(torch.tensor([link.rate, link.hop]))
    assert_ranks_agree(run.shared)
    assert run.wire.state_dict()["progress"]["settled"]


def test_noise_around_a_threshold_does_not_unseat_a_choice():
    for dense in (1.04, 1.06):
        steps = {"dense": dense, "int8": 1.0}
        assert [forecast.choose(steps, current) for current in steps] == [*steps]
    assert forecast.choose({"dense": 1.1, "int8": 1.0}, "dense") == "int8"
    assert forecast.choose({"dense": 1.02, "int8": 1.0}, "int8") == "dense"
    assert forecast.choose({"dense": 0.002, "int8": 0.001}, None) == "dense"
