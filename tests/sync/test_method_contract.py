"""What every method promises, through real DDP."""

import copy
import math
import time

import pytest
import torch
import torch.distributed as dist
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import thinwire
from support.models import (
    COMPOSED,
    FORGETFUL,
    METHODS,
    SMALL_BUCKETS,
    Probe,
    Run,
    assert_ranks_agree,
    assert_same_bits,
    flat,
    from_every_rank,
    loss_of,
    mlp,
    noise,
)
from support.ranks import on_ranks

EVERY = [*METHODS, *COMPOSED]
WITH_VARYING_SIZES = ["threshold", "adaq", "inceptionn"]
every_method = pytest.mark.parametrize("spec", EVERY)
shapes = st.lists(st.sampled_from([0, 1, 2, 3, 31, 129]), max_size=2).map(tuple)


def check_conservation(spec, sizes, fill):
    """Over any number of steps, what was delivered and what is held add up to the gradients."""
    sizes = [*sizes, (40, 50)]
    run = Run(Probe(*sizes), spec, sgd={"momentum": 0}, **SMALL_BUCKETS)
    given_total = delivered = 0
    for step in range(3):
        grads = [fill(noise(size, step)) for size in sizes]
        agreed = flat(run.exchange(grads))
        assert_ranks_agree(agreed)
        given_total, delivered = given_total + flat(grads), delivered + agreed
    held = flat(
        run.state.get(f"residual/{name}", torch.zeros_like(param))
        for name, param in run.net.named_parameters()
    )
    if spec in FORGETFUL or "alltoall" in spec:
        assert delivered.isfinite().all()
        return
    held = held / 0.1 if spec == "efsignsgd" else held
    # A sum in 16 bits rounds once more, after feedback.
    rounding = {"fp16": 5e-3, "bf16": 4e-2}.get(spec, 0) if dist.get_world_size() > 2 else 0
    expected = from_every_rank(given_total - held).mean(0)
    torch.testing.assert_close(delivered, expected, rtol=0, atol=rounding + 2e-5)


@every_method
@on_ranks(2)
def test_sent_plus_residual_is_the_gradient_for_any_shapes(spec):
    @settings(
        derandomize=True, deadline=None, max_examples=12, phases=[Phase.generate], database=None
    )
    @given(st.lists(shapes, max_size=4), st.sampled_from(["clone", "zero_", "sign"]))
    def check(sizes, fill):
        check_conservation(spec, sizes, getattr(torch.Tensor, fill))

    check()


@every_method
@on_ranks(3)
def test_empty_tiny_odd_and_tied_tensors_on_three_ranks(spec):
    for fill in (torch.clone, torch.zeros_like, torch.sign):
        check_conservation(spec, [(0,), (0, 4), (), (1, 1), (3,), (129, 3), (7, 11, 13)], fill)


@every_method
@on_ranks(2)
def test_it_learns(spec):
    spec = {"topk": "topk:density=0.05", "dgc": "dgc:density=0.05"}.get(spec, spec)
    spec = "signsgd:ties=alternate" if spec == "signsgd" else spec
    sgd = {"lr": 0.01, "momentum": 0} if spec.startswith(("signsgd", "signum")) else {"lr": 0.5}
    run = Run(mlp(depth=1), spec, sgd=sgd)
    losses = [run.step(step) for step in range(120)]
    assert losses[-1] < losses[0] / 10, losses[-1] / losses[0]


@every_method
@on_ranks(3)
def test_ranks_keep_the_same_bits_with_many_buckets_and_a_slow_rank(spec):
    calm, slowed = (Run(mlp(depth=12), spec, **SMALL_BUCKETS) for _ in range(2))
    for index, param in enumerate(slowed.net.parameters()):
        if dist.get_rank() == 1 and index % 3 == 0:
            param.register_hook(lambda _: time.sleep(0.004))
    assert_ranks_agree(slowed.train(5).weights)
    assert_same_bits(slowed.weights, calm.train(5).weights)
    assert len(slowed.model.reducer._get_zeros_like_grad_buckets()) >= 12


@pytest.mark.parametrize("spec", [*EVERY, "dgc:warmup_steps=3,clip=0.01", "topk:density=0.9"])
@on_ranks(3)
def test_results_do_not_depend_on_buckets(spec):
    layouts = [{}, SMALL_BUCKETS, {"bucket_cap_mb": 0.02, "gradient_as_bucket_view": True}]
    first, *others = (Run(mlp(depth=5), spec, **layout).train(5).weights for layout in layouts)
    for weights in others:
        assert_same_bits(weights, first)


@pytest.mark.parametrize("spec", [*EVERY, "dgc:warmup_steps=5", "powersgd:warmup_steps=4"])
@on_ranks(3)
def test_resuming_from_state_gives_the_same_bits(spec):
    sgd = {"weight_decay": 0.01}
    straight = Run(mlp(), spec, sgd=sgd, **SMALL_BUCKETS).train(3)
    resumed = Run(mlp(), spec, sgd=sgd, **SMALL_BUCKETS)
    for part in ("net", "optimizer", "wire"):
        getattr(resumed, part).load_state_dict(copy.deepcopy(getattr(straight, part).state_dict()))
    assert_same_bits(resumed.train(range(3, 7)).weights, straight.train(range(3, 7)).weights)
    assert resumed.wire.stats() == straight.wire.stats()


@pytest.mark.parametrize("poison", [math.inf, math.nan])
@pytest.mark.parametrize("spec", [*EVERY, "dgc:clip=1", "topk:density=0.9"])
@on_ranks(3)
def test_one_ranks_overflow_shows_everywhere_and_poisons_nothing(spec, poison):
    sizes = [(60, 70), (70,), (60, 70)]
    run = Run(Probe(*sizes), spec, **SMALL_BUCKETS)
    for victim in range(len(sizes)):
        grads = [noise(size, victim) for size in sizes]
        if dist.get_rank() == 1:
            grads[victim].view(-1)[17] = poison
        run.optimizer.zero_grad()
        run.model(grads).backward()
        assert not run.net.weights[victim].grad.isfinite().all()
        assert all(tensor.isfinite().all() for tensor in run.state.values())
        assert flat(run.exchange([noise(size) for size in sizes])).isfinite().all()
    assert_ranks_agree(run.weights)
    assert run.weights.isfinite().all()


def scaled_step(run, scaler, step, factor=1.0):
    run.optimizer.zero_grad()
    scaler.scale(loss_of(run.model, step) * factor).backward()
    scaler.step(run.optimizer)
    scaler.update()


@every_method
@on_ranks(2)
def test_a_changing_loss_scale_changes_nothing(spec):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**10, growth_interval=2)
    scaled = Run(mlp(), spec, scaler=scaler)
    for step in range(6):
        scaled_step(scaled, scaler, step)
    assert scaler.get_scale() == 2.0**13
    assert_same_bits(scaled.weights, Run(mlp(), spec).train(6).weights)


@pytest.mark.parametrize("fused", [False, True])
@every_method
@on_ranks(2)
def test_every_rank_skips_the_step_that_overflowed_on_one(spec, fused):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**10)
    run = Run(mlp(), spec, scaler=scaler, sgd={"fused": fused})
    scaled_step(run, scaler, 0)
    before = run.weights
    scaled_step(run, scaler, 1, factor=math.inf if dist.get_rank() else 1.0)
    assert scaler.get_scale() == 2.0**9
    assert_same_bits(run.weights, before)
    scaled_step(run, scaler, 2)
    control = Run(mlp(), spec).train(1)
    loss_of(control.model, 1).backward()  # A pass that nobody uses, without any overflow.
    control.train([2])
    if fused:  # Its step is called all the same, so a rank without an overflow keeps its part.
        assert (run.weights - control.weights).norm() < (control.weights - before).norm()
    else:
        assert_same_bits(run.weights, control.weights)
    assert_ranks_agree(run.weights)


@pytest.mark.parametrize("spec", [*METHODS[1:], *COMPOSED[:3], "dgc:clip=0.01"])
@on_ranks(2)
def test_the_reference_path_matches_and_never_reads_the_device(spec):
    class Reads(TorchDispatchMode):
        seen = ()

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*function.tags}:
                indexing = function is torch.ops.aten.index.Tensor
                if not indexing or args[1][0].dtype == torch.bool:
                    self.seen += (function,)
            return function(*args, **(kwargs or {}))

    scaler = torch.amp.GradScaler("cpu")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("THINWIRE_KERNELS", "reference")
        run = Run(mlp(), spec, scaler=scaler)
    assert run.wire.stats().kernels == "reference"
    for step in range(3):
        run.optimizer.zero_grad()
        loss = scaler.scale(loss_of(run.model, step))
        with Reads() as reads:
            loss.backward()
            assert bool(reads.seen) == (spec in WITH_VARYING_SIZES), reads.seen
            loss.item()
            assert reads.seen
        scaler.step(run.optimizer)
        scaler.update()
    assert_same_bits(run.weights, Run(mlp(), spec).train(3).weights)


@every_method
@on_ranks(2)
def test_tied_weights_have_one_state(spec):
    net = mlp()
    net[4].weight = net[0].weight
    run = Run(net, spec, **SMALL_BUCKETS).train(4)
    assert_ranks_agree(run.weights)
    assert not any(key.endswith("/4.weight") for key in run.state)
    assert not torch.equal(net[0].weight, mlp()[0].weight)


@every_method
@on_ranks(2)
def test_frozen_parameters_cost_nothing_and_can_be_unfrozen(spec):
    net = mlp()
    net[0].requires_grad_(False)
    first = Run(net, spec).train(3)
    assert torch.equal(net[0].weight, mlp()[0].weight)
    assert not any("/0." in key for key in first.state)
    assert first.wire.stats().dense_bytes == 3 * 4 * 2 * (48 * 48 + 48)

    state = copy.deepcopy(first.wire.state_dict())
    del first
    second = Run(net.requires_grad_(), spec)
    second.wire.load_state_dict(state)
    assert all(torch.equal(second.state[key], kept) for key, kept in state["tensors"].items())
    assert_ranks_agree(second.train(3).weights)
    assert not torch.equal(net[0].weight, mlp()[0].weight)


@on_ranks(2)
def test_unfreezing_behind_ddps_back_is_reported():
    net = mlp()
    net[0].requires_grad_(False)
    run = Run(net, "int8").train(2)
    net.requires_grad_()
    with pytest.warns(thinwire.ThinwireWarning, match="0.weight was frozen") as caught:
        run.train(3)
    assert len(caught) == 1


@every_method
@on_ranks(3)
def test_ddp_on_a_subgroup(spec):
    group = dist.new_group([1, 2])
    if dist.get_rank() > 0:
        run = Run(mlp(), spec, process_group=group).train(4)
        assert_ranks_agree(run.weights, group)
        assert run.wire.state_dict()["world_size"] == 2
        if spec == "dense":
            assert_same_bits(run.weights, Run(mlp(), None, process_group=group).train(4).weights)


@every_method
@on_ranks(2)
def test_autocast_around_backward_changes_nothing_in_the_hook(spec):
    grads = [noise((40, 50))]
    plain, cast = (Run(Probe((40, 50)), spec) for _ in range(2))
    with torch.autocast("cpu"):
        result = flat(cast.exchange(grads))
    assert_same_bits(result, flat(plain.exchange(grads)))


@on_ranks(2)
def test_several_models_and_a_compiled_one():
    runs = [Run(mlp(), "int4"), Run(mlp(), "powersgd")]
    for step in range(3):
        for run in runs:
            run.optimizer.zero_grad()
        sum(loss_of(run.model, step) for run in runs).backward()
        for run in runs:
            run.optimizer.step()
    compiled = Run(mlp(), None)
    compiled.model = torch.compile(compiled.model, backend="eager")
    thinwire.compress(compiled.model, "int4")
    assert_same_bits(compiled.train(3).weights, runs[0].weights)
    assert_same_bits(runs[1].weights, Run(mlp(), "powersgd").train(3).weights)


@pytest.mark.parametrize("spec", ["int4", "dgc:density=0.05", "thin"])
@on_ranks(2)
def test_a_compiled_model_and_step_under_autocast_compile_once(spec):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    def train(compiled):
        run = Run(mlp(), spec)
        model, step, counts = compiled(run.model), compiled(lambda: run.optimizer.step()), []
        for number in range(8):
            run.optimizer.zero_grad()
            with torch.autocast("cpu"):
                loss = loss_of(model, number)
            loss.backward()
            step()
            counts.append(len(graphs))
        return run.weights, counts

    torch.compiler.reset()
    weights, counts = train(lambda function: torch.compile(function, backend=backend))
    assert 0 < counts[1] == counts[-1]
    assert_same_bits(weights, train(lambda function: function)[0])


@on_ranks(2)
def test_powersgd_is_exact_up_to_its_rank():
    left, right = noise((60, 3), rank=0), noise((3, 70))
    agreed = Run(Probe((60, 70)), "powersgd:rank=3").exchange([left @ right])[0]
    torch.testing.assert_close(agreed, left @ from_every_rank(right).mean(0), atol=1e-4, rtol=0)


@on_ranks(2)
def test_powersgd_converges_on_the_best_approximation_after_an_all_zero_step():
    run = Run(Probe((60, 70)), "powersgd:rank=1")
    assert not run.exchange([torch.zeros(60, 70)])[0].any()
    spike = noise((60, 1), rank=0) @ noise((1, 70), rank=1)
    for step in range(3):
        agreed = run.exchange([spike + 0.01 * noise((60, 70), step)])[0]
    assert nn.functional.cosine_similarity(agreed.flatten(), spike.flatten(), dim=0) > 0.999
