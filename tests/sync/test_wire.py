"""Statistics and saved state."""

import copy
import io
import math

import pytest
import torch
import torch.distributed as dist

import thinwire
from support.buffers import with_changing_buffer
from support.models import SMALL_BUCKETS, Probe, Run, assert_same_bits, flat, loss_of, mlp, noise
from support.ranks import on_ranks
from thinwire.comm import channel
from thinwire.sync.torch_internals import BUFFER_SYNC_ARGUMENT


@pytest.mark.parametrize(
    ("spec", "payload"),
    {
        "dense": 4 * 131_072 + 4 * 256,
        "bf16": 2 * 131_072 + 2 * 256,
        "int4": 131_072 // 2 + 2 * 1024 + 260,
        "sign": 131_072 // 8 + 2 * 1024 + 260,
        "dgc": 4 * 132 + 8 + 260,
        "powersgd": 4 * 4 * (256 + 512) + 4 * 256,
    }.items(),
)
@on_ranks(2)
def test_bytes_are_counted(spec, payload):
    run = Run(Probe((256, 512), (256,)), spec)
    assert run.wire.stats().ratio == 1
    for step in range(3):
        run.exchange([noise((256, 512), step), noise((256,), step)])
    stats = run.wire.stats()
    assert (stats.method, stats.kernels, stats.steps) == (spec, "numba", 3)
    assert (stats.bytes_sent, stats.ratio) == (3 * payload, 4 * (131_072 + 256) / payload)


@on_ranks(3)
def test_each_bucket_takes_one_collective_launched_during_backward():
    run, events = Run(mlp(depth=6), "dgc", **SMALL_BUCKETS).train(2), []
    run.net[0].weight.register_hook(lambda _: events.append("first layer"))
    gather = channel.all_gather_single
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            channel, "all_gather_single", lambda *a, **k: events.append("gather") or gather(*a, **k)
        )
        run.train(1)
    buckets = len(run.model.reducer._get_zeros_like_grad_buckets())
    assert events == ["gather"] * (buckets - 1) + ["first layer", "gather"]
    assert buckets >= 6


@on_ranks(2)
def test_buffer_broadcasts_are_counted_and_reported():
    net = with_changing_buffer(mlp(), 4096)
    run = Run(net, "sign")
    with pytest.warns(thinwire.ThinwireWarning, match=r"16,\d{3} bytes of buffers") as caught:
        run.train(4)
    assert len(caught) == 1
    quiet = Run(copy.deepcopy(net), "sign", **{BUFFER_SYNC_ARGUMENT: False}).train(4).wire.stats()
    # The first pass finds the ranks alike, and two more compare before they send.
    sent = 3 * 16_384 + 3 * 32 + 2 * 32
    assert (quiet.buffer_bytes, run.wire.stats().buffer_bytes) == (0, sent)
    assert run.wire.stats().bytes_sent == quiet.bytes_sent + sent
    assert run.wire.stats().dense_bytes == quiet.dense_bytes + 4 * 16_384


@on_ranks(2)
def test_synced_and_flush_leave_gradient_methods_as_they_are():
    run = Run(mlp(), "topk").train(2)
    weights, stats = run.weights, run.wire.stats()
    run.wire.flush()
    if dist.get_rank() == 0:
        with run.wire.synced():
            assert_same_bits(run.weights, weights)
    assert run.wire.stats() == stats


@on_ranks(2)
def test_state_format_1_loads_without_pickled_code():
    counters = {
        "steps": 7,
        "all_reduce_steps": 1,
        "bytes_sent": 9,
        "buffer_bytes": 2,
        "dense_bytes": 90,
    }
    tensors = {"residual/weights.0": noise((4, 5)), "velocity/weights.0": noise((4, 5), 1)}
    stored = {
        "format": 1,
        "method": "dgc:density=0.001,warmup_steps=0,masking=true",
        "rank": dist.get_rank(),
        "world_size": 2,
        "counters": counters,
        "tensors": tensors,
    }
    wire, file = Run(Probe((4, 5)), "dgc").wire, io.BytesIO()
    wire.load_state_dict(stored)
    torch.save(wire.state_dict(), file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    torch.testing.assert_close(loaded.pop("tensors"), stored.pop("tensors"), atol=0, rtol=0)
    assert loaded == stored | {
        "format": 2,
        "progress": {},
        "discards_passes": False,
        "accumulates_by_hand": False,
    }


@pytest.mark.parametrize("was_passed", [True, False])
@on_ranks(2)
def test_state_format_1_is_scaled_only_if_its_scaler_was_not_passed(was_passed):
    straight = Run(mlp(), "topk").train(3)
    state, scaler = copy.deepcopy(straight.wire.state_dict()), torch.amp.GradScaler("cpu", 1024.0)
    for tensor in () if was_passed else state["tensors"].values():
        tensor *= 1024
    resumed = Run(copy.deepcopy(straight.net), "topk", scaler=scaler if was_passed else None)
    resumed.optimizer.load_state_dict(copy.deepcopy(straight.optimizer.state_dict()))
    resumed.wire.load_state_dict(state | {"format": 1})
    resumed.optimizer.zero_grad()
    scaler.scale(loss_of(resumed.model, 3)).backward()
    scaler.step(resumed.optimizer)
    assert_same_bits(resumed.weights, straight.train([3]).weights)


@on_ranks(2)
def test_a_wrong_state_is_refused_whole():
    good, run = Run(mlp(), "topk").train(2).wire.state_dict(), Run(mlp(), "topk")

    def with_tensor(name, tensor):
        return good | {"tensors": good["tensors"] | {name: tensor}}

    for state, message in [
        (run.net.state_dict(), "not the result of wire.state_dict"),
        (good | {"format": 3}, "upgrade thinwire"),
        (good | {"method": "sign"}, "from 'sign'"),
        (good | {"counters": good["counters"] | {"steps": "3"}}, "lacks steps"),
        (good | {"tensors": None}, "lacks tensors"),
        (good | {"tensors": {}}, "lacks 'residual/0.weight'"),
        (with_tensor("residual/9.bias", torch.ones(48)), "which this model and method do not"),
        (with_tensor("residual/4.bias", torch.ones(3)), r"\(3,\) in the state, but \(48,\)"),
        (with_tensor("residual/4.bias", torch.full((48,), math.nan)), "not finite"),
    ]:
        with pytest.raises(thinwire.UsageError, match=message):
            run.wire.load_state_dict(state)
    assert not flat(run.state.values()).any()
    with pytest.warns(thinwire.ThinwireWarning, match="the state of rank 5"):
        run.wire.load_state_dict(good | {"rank": 5})
