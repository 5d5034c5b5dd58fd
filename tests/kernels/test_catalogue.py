"""The published baselines: what each paper promises, and the same bytes on every back end."""

import math

import pytest
import torch
from hypothesis import given, settings

from support.gradients import decode, encode, gradient, gradients, round_trip
from support.models import BASELINES, METHODS
from thinwire.codecs import CodecCall
from thinwire.kernels import cpu, layout, reference
from thinwire.sync.methods.spec import parse_method
from thinwire.testing import check_codec

VARIANTS = [
    *("randomk:density=0.01,unbiased=true", "threshold:threshold=2.5", "adaq:density=0.01"),
    *("qsgd:levels=5,block=0", "qsgd:levels=256,block=192", "sketch:quantiles=3"),
    *("sketch:quantiles=256", "inceptionn:error_bound=2e-10"),
]
every_baseline = pytest.mark.parametrize("spec", [*BASELINES, *VARIANTS])
a_few = settings(max_examples=15)


def codec_of(spec, step=0, rank=0):
    return parse_method(spec)._codec().on(CodecCall("weight", step, rank))


def sent_of(spec, grad, step=0):
    return round_trip(codec_of(spec, step), cpu, grad, torch.zeros_like(grad)).double()


def energy(values):
    return values.double().square().sum().item()


@pytest.mark.parametrize(
    "spec", [*(m for m in METHODS if m not in ("dense", "dgc", "powersgd")), *VARIANTS]
)
def test_the_public_contract_holds(spec):
    assert 0 < check_codec(spec).bits < 35


@every_baseline
@a_few
@given(grad=gradients)
def test_numba_gives_the_references_bits(spec, grad):
    def two_steps(kernels):
        codec, residual = codec_of(spec), torch.zeros_like(grad)
        payloads = [encode(codec, kernels, grad.roll(n), residual, gain=0.37) for n in range(2)]
        return [*payloads, residual, decode(codec, kernels, payloads, len(grad), 1 / 3)]

    for fused, plain in zip(two_steps(cpu), two_steps(reference), strict=True):
        assert torch.equal(fused, plain)


@pytest.mark.parametrize(
    ("spec", "bits"),
    {
        "randomk": 0.3 * 32,
        "randomk:density=0.01": 0.01 * 32,
        "signsgd": 1,
        "signum": 1,
        "efsignsgd": 1,
        "onebit": 1,
        "qsgd": 8,
        "qsgd:levels=7": 4,
        "qsgd:levels=255": 9,
        "terngrad": 2,
        "natural": 8,
        "sketch": 6,
        "u8bit": 8,
        "adaq": 2,
        "adaq:density=0.01": 0.01 * 16,
        # For a Gaussian, P(|x| >= 3) is 0.0027, P(|x| >= 1) is 0.3173, and P(|x| < 1/32) is 0.0249.
        "threshold:threshold=3": 0.0027 * 48,
        "threshold:threshold=1": 1 + 0.3173 * 32,
        "inceptionn": 2 + 0.3173 * 32 + (1 - 0.3173 - 0.0249) * 16 + 0.0241 * 8,
    }.items(),
)
def test_payloads_are_within_a_tenth_of_their_nominal_bits(spec, bits):
    grad = gradient(2**20)
    payload = encode(codec_of(spec), cpu, grad, torch.zeros_like(grad))
    assert 8 * len(payload) / 2**20 == pytest.approx(bits, rel=0.1)


@a_few
@given(grad=gradients)
def test_signs_and_their_levels(grad):
    wide = grad.double()
    assert torch.equal(sent_of("signsgd", grad), torch.where(wide < 0, -1.0, 1.0).double())
    scaled, means = (energy(sent_of(spec, grad) - wide) for spec in ("efsignsgd", "onebit"))
    least = energy(grad) - wide.abs().sum().item() ** 2 / len(grad)
    assert scaled == pytest.approx(least, abs=1e-6 * energy(grad))
    assert means <= scaled + 1e-6 * energy(grad)


def test_inputs_that_grace_gets_wrong():
    assert sent_of("onebit", torch.tensor([-1.0, 1.0])).tolist() == [-1, 1]
    assert sent_of("threshold", torch.tensor([-0.001, -0.5])).tolist() == [0, -0.5]
    assert sent_of("terngrad", torch.full((1000,), -0.375)).unique().tolist() == [-0.375]


@pytest.mark.parametrize("spec", ["adaq", "adaq:density=0.01", "sketch", "onebit"])
@a_few
@given(grad=gradients)
def test_a_projection_loses_exactly_the_energy_that_it_does_not_send(spec, grad):
    sent = sent_of(spec, grad)
    lost = energy(grad) - energy(sent)
    assert energy(sent - grad) == pytest.approx(lost, abs=1e-6 * energy(grad))


@pytest.mark.parametrize("density", [0.3, 0.01])
def test_adaq_sends_the_largest_share_of_each_sign(density):
    grad = gradient(500_000) + 0.5
    sent = sent_of(f"adaq:density={density}", grad)
    assert len(sent.unique()) == 3
    for side, chosen in ((grad, sent > 0), (-grad, sent < 0)):
        assert chosen.sum() / (side > 0).sum() == pytest.approx(density, rel=0.15)
        assert side[chosen].min() > side[~chosen].max()


def test_sketch_fills_its_bins_alike():
    counts = sent_of("sketch", gradient(640_000, "heavy-tailed")).unique(return_counts=True)[1]
    assert len(counts) == 64
    assert 6_000 < counts.min() <= counts.max() < 15_000


def test_sketch_keeps_both_signs_of_a_gradient_that_is_mostly_zero():
    grad = gradient(100_000) * (gradient(100_000, seed=1) > 2.5)
    assert torch.equal(sent_of("sketch", grad).sign().float(), grad.sign())


@a_few
@given(grad=gradients)
def test_bounds_on_each_entrys_error(grad):
    limit = grad[0].abs().item() or 1.0
    if 1e-25 <= limit <= 1e25:
        sent = sent_of(f"threshold:threshold={limit}", grad)
        assert torch.equal(sent.float(), grad * (grad.abs() >= limit))
    for bound in (2**-10, 2e-10, 0.3):
        assert (sent_of(f"inceptionn:error_bound={bound}", grad) - grad).abs().max() < bound
    assert (sent_of("u8bit", grad) - grad).abs().max() <= 0.009 * grad.abs().max()


def test_u8bit_picks_the_nearest_of_its_128_magnitudes():
    table, edges = (each(torch.device("cpu")) for each in (layout.decades, layout.decade_edges))
    assert len(table.abs().unique()) == 128
    grad = torch.cat([torch.logspace(-8, 0, 20_000), -edges, edges.nextafter(torch.zeros(1))])
    nearest = (grad[:, None].double() - table).abs().amin(dim=1)
    assert ((sent_of("u8bit", grad) - grad).abs() <= nearest * (1 + 1e-4)).all()


def draws(spec, grad, count=400):
    return torch.stack([sent_of(spec, grad, step) for step in range(count)])


def assert_right_on_average(sent, expected):
    errors = sent - expected
    assert energy(errors.mean(0)) == pytest.approx(energy(errors) / len(sent) ** 2, rel=0.25)


@pytest.mark.parametrize(("levels", "block"), [(127, 128), (1, 64), (4, 1024)])
def test_qsgd_is_unbiased_within_its_variance(levels, block):
    grad = gradient(2048)
    sent = draws(f"qsgd:levels={levels},block={block}", grad)
    assert_right_on_average(sent, grad)
    bound = min(block / levels**2, math.sqrt(block) / levels)
    assert energy(sent - grad) / len(sent) <= bound * energy(grad)
    steps = sent.view(-1, 2048 // block, block) / grad.view(-1, block).norm(dim=1)[:, None] * levels
    assert (steps - steps.round()).abs().max() < 1e-3


def test_qsgd_stays_unbiased_when_a_huge_tensor_shares_one_norm():
    grad = torch.ones(4_000_000)
    assert draws("qsgd:levels=1,block=0", grad, 8).mean() == pytest.approx(1, abs=0.025)


def test_terngrad_is_unbiased_for_the_clipped_gradient():
    grad = gradient(2048)
    limit = 2.5 * grad.std(correction=0)
    clipped, sent = grad.clamp(-limit, limit), draws("terngrad", grad)
    assert sent.unique().tolist() == pytest.approx([-limit.item(), 0, limit.item()])
    assert_right_on_average(sent, clipped)
    variance = (limit * clipped.abs().sum() - energy(clipped)).item()
    assert energy(sent - clipped) / len(sent) == pytest.approx(variance, rel=0.01)


def test_natural_is_unbiased_between_neighbouring_powers():
    grad = gradient(2048)
    sent = draws("natural", grad)
    assert_right_on_average(sent, grad)
    assert energy(sent - grad) / len(sent) <= energy(grad) / 8
    assert (sent.frexp().mantissa.abs() == 0.5).all()
    assert ((sent / grad).log2().abs() < 1).all()
    ends = torch.tensor([0, 2.0**-120, 2.0**-108, -(2.0**18), 1e9])
    assert sent_of("natural", ends).tolist() == [0, 0, 2.0**-108, -(2.0**18), 2.0**18]


@pytest.mark.parametrize(("numel", "density"), [(1000, 0.3), (1000, 0.7), (997, 0.05)])
def test_randomk_gives_each_entry_the_same_chance(numel, density):
    grad, count = gradient(numel), math.ceil(density * numel)
    before, sent = torch.get_rng_state(), draws(f"randomk:density={density}", grad)
    assert torch.equal(torch.get_rng_state(), before)
    assert (sent.count_nonzero(dim=1) == count).all()
    assert_right_on_average(sent, grad * count / numel)
    lost = energy(sent - grad) / len(sent) / energy(grad)
    assert lost == pytest.approx(1 - count / numel, abs=0.01)
    assert_right_on_average(draws(f"randomk:density={density},unbiased=true", grad), grad)


@pytest.mark.parametrize("name", ["randomk", "qsgd", "terngrad", "natural"])
def test_random_choices_vary_by_step_seed_and_but_for_randomk_by_rank(name):
    def payload(spec, **codec_call):
        return encode(codec_of(spec, **codec_call), cpu, gradient(500), torch.zeros(500))

    assert not torch.equal(payload(name), payload(name, step=1))
    assert not torch.equal(payload(name), payload(f"{name}:seed=1"))
    assert torch.equal(payload(name), payload(name, rank=1)) == (name == "randomk")


@pytest.mark.parametrize(
    "spec", ["threshold", "threshold:threshold=3", "inceptionn", "sketch:quantiles=3"]
)
def test_a_garbled_payload_writes_nothing_outside_the_tensor(spec):
    codec, arena, grad = codec_of(spec), torch.zeros(400_000), gradient(70_001)
    payload = encode(codec, cpu, grad, torch.zeros_like(grad))
    for _ in range(10):
        payload[8:].random_(256)
        codec.decode(cpu, payload[None], arena[100_000:170_001], 1.0)
    assert not arena[:100_000].any()
    assert not arena[170_001:].any()
