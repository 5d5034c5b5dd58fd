"""The kernels of `thin`, and the tiled codecs of SparseLoCo and DeMo."""

import math

import pytest
import torch

from support.back_ends import fused
from thinwire.codecs import CodecCall, TileCosines, TileLargest
from thinwire.kernels import Drift, Feed, layout, reference

each_back_end = pytest.mark.parametrize("kernels", [fused, reference], ids=lambda each: each.NAME)
FILLS = [torch.clone, torch.zeros_like, torch.sign, lambda x: x * (x > 2), lambda x: x * 1e-30]


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def picked(kernels, values, ways):
    payload = torch.zeros(1, layout.picks_size(len(values), ways), dtype=torch.uint8)
    kernels.encode_picks(values, payload[0], ways)
    kernels.add_picks(payload, sent := torch.zeros_like(values), 1.0, ways)
    return payload, sent


@each_back_end
def test_each_lane_sends_the_sign_of_its_largest_at_the_blocks_mean(kernels):
    values = noise(3, 8, 64)
    payload, sent = picked(kernels, values.flatten(), 8)
    peaks = values.abs().amax(dim=1, keepdim=True)
    expected = (values.abs() == peaks) * values.sign() * peaks.mean(dim=2, keepdim=True)
    torch.testing.assert_close(sent, expected.flatten(), rtol=2**-8, atol=0)
    assert payload.numel() == 8 + 3 * 64 * 4 // 8


@pytest.mark.parametrize("ways", [1, 2, 8, 64])
@pytest.mark.parametrize("numel", [1, 5, 64, 129, 513, 5000])
def test_back_ends_agree_and_a_round_only_moves_what_is_unsent(ways, numel):
    for fill in FILLS:
        begun, results = Drift(*fill(noise(2, numel))), []
        for kernels in (fused, reference):
            drift = Drift(*(each.clone() for each in begun))
            payload, sent = picked(kernels, drift.unsent(), ways)
            kernels.encode_picks(drift, direct := torch.zeros_like(payload[0]), ways)
            assert torch.equal(direct, payload[0])
            assert (drift.unsent() - sent).norm() <= drift.unsent().norm()

            kernels.settle_picks(drift, payload, payload.repeat(2, 1), 0.5, 0.25, ways)
            left = begun.unsent() - sent
            torch.testing.assert_close(drift.shared, begun.shared + sent)
            torch.testing.assert_close(drift.own - drift.shared, 0.25 * left)
            results.append([payload, *(each.clone() for each in drift)])

            kernels.settle_picks(drift, payload[:0], payload, 1.0, 0.25, ways)
            assert not drift.unsent().any()
        assert all(map(torch.equal, *results))


@each_back_end
@pytest.mark.parametrize("poison", [math.inf, math.nan, 3e38])
def test_an_overflow_shows_where_it_was(kernels, poison):
    values = noise(2000)
    values[700] = poison
    _, sent = picked(kernels, values, 8)
    assert sent[700].isnan()
    assert sent[:512].isfinite().all()


@pytest.mark.parametrize("codec", [TileLargest(density=0.05), TileCosines(count=32)], ids=str)
@pytest.mark.parametrize(
    "shape", [(), (3,), (5000,), (1, 70), (131, 67), (128, 192), (8, 4, 3, 3)], ids=str
)
def test_tiles_of_any_shape_send_or_keep_every_entry(codec, shape):
    for fill in FILLS[:4]:
        grad = fill(noise(*shape))
        here = codec.on(CodecCall(shape=grad.shape, strides=grad.stride()))
        payload = torch.zeros(here.size(grad.numel()), dtype=torch.uint8)
        residual, sent = torch.zeros(2, grad.numel())
        here.encode(fused, Feed(grad=grad.flatten().clone(), residual=residual), payload)
        here.decode(fused, payload[None], sent, 1.0)
        torch.testing.assert_close(sent + residual, grad.flatten())
        assert residual.norm() < grad.norm() or not grad.any()
        assert len(payload) % layout.ALIGNMENT == 0
