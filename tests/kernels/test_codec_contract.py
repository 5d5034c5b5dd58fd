"""What the codecs with fused kernels promise, on every back end."""

import math

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from support.back_ends import fused
from support.gradients import decode, encode, gradient, gradients, round_trip
from thinwire.codecs import Blocks, Halves, Largest
from thinwire.kernels import Feed, Momentum, reference

CODECS = {
    "fp16": Halves(torch.float16),
    "bf16": Halves(torch.bfloat16),
    "int8": Blocks(8),
    "int4": Blocks(4),
    "sign": Blocks(1),
    "top-0.1%": Largest(0.001),
    "top-30%": Largest(0.3),
}
every_codec = pytest.mark.parametrize("codec", CODECS.values(), ids=CODECS)
every_back_end = pytest.mark.parametrize("kernels", [reference, fused], ids=lambda each: each.NAME)


def in_blocks(values):
    return torch.nn.functional.pad(values.double(), (0, -len(values) % 128)).view(-1, 128)


@every_back_end
@every_codec
@given(grad=gradients)
def test_sent_plus_residual_is_the_input(codec, kernels, grad):
    residual = grad.flip(0) / 3
    total = grad + residual
    sent = round_trip(codec, kernels, grad, residual)
    slack = 2**-23 * torch.maximum(sent.abs(), total.abs())
    assert ((sent.double() + residual - total).abs() <= slack).all()


@every_back_end
@every_codec
@given(grad=gradients)
@example(grad=gradient(200_000, "rising"))
@example(grad=gradient(200_000, "periodic"))
def test_error_is_within_the_codecs_bound(codec, kernels, grad):
    sent = round_trip(codec, kernels, grad, torch.zeros_like(grad))
    error, size = sent.double() - grad, grad.double().abs()
    match codec:
        case Halves(dtype):
            limits = torch.finfo(dtype)
            bound = (size + limits.tiny) * limits.eps / 2 + (size - limits.max).clamp(min=0)
            assert (error.abs() <= bound).all()
        case Blocks(1):
            lengths, blocks = in_blocks(torch.ones_like(grad)).sum(1), in_blocks(size)
            energy = blocks.square().sum(1)
            least = energy - blocks.sum(1).square() / lengths
            assert (in_blocks(error).square().sum(1) <= least + 1e-4 * energy).all()
        case Blocks(bits):
            level = in_blocks(size).amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
            assert (in_blocks(error).abs() <= 0.503 * level + 2**-120).all()
        case Largest(density):
            count = math.ceil(round(density * len(grad), 6))
            largest = size.argsort(descending=True, stable=True)[:count]
            expected = torch.zeros_like(grad)
            expected[largest] = grad[largest].bfloat16().float()
            assert torch.equal(sent, expected)


@every_codec
@given(grad=gradients, gain=st.sampled_from([1.0, 0.37, 2.0**-16]), masking=st.booleans())
@example(grad=gradient(65_537), gain=0.37, masking=True)
def test_fused_kernels_give_the_references_bits(codec, grad, gain, masking):
    def three_steps(kernels):
        residual, velocity, momentum = torch.zeros_like(grad), torch.zeros_like(grad), None
        if isinstance(codec, Largest):
            momentum = Momentum(
                velocity=velocity, decay=0.9, carry=0.81, boost=1.9, masking=masking
            )
        payloads = [
            encode(codec, kernels, grad.roll(step), residual, gain=gain, momentum=momentum)
            for step in range(3)
        ]
        return [*payloads, residual, velocity, decode(codec, kernels, payloads, len(grad), 1 / 3)]

    for ours, plain in zip(three_steps(fused), three_steps(reference), strict=True):
        assert torch.equal(ours, plain)


@every_back_end
@every_codec
@pytest.mark.parametrize("poison", [math.inf, -math.inf, math.nan, 3e38])
def test_overflow_is_signalled_and_never_stored(codec, kernels, poison):
    for numel, position in [(1, 0), (1000, 999), (70_000, 12_345)]:
        grad, residual = gradient(numel), gradient(numel, seed=1)
        grad[position], before = poison, residual[position].clone()
        assert round_trip(codec, kernels, grad, residual).isnan().any()
        assert residual.abs().max() < 100
        assert isinstance(codec, Largest) or residual[position] == before


@every_back_end
@every_codec
def test_decoding_sums_the_ranks(codec, kernels):
    grads = [gradient(70_001, seed=rank) for rank in range(3)]
    payloads = [encode(codec, kernels, grad, torch.zeros_like(grad)) for grad in grads]
    alone = sum(decode(codec, kernels, [payload], 70_001) for payload in payloads)
    torch.testing.assert_close(decode(codec, kernels, payloads, 70_001, 0.25), alone / 4)


@pytest.mark.parametrize(
    ("name", "bits"),
    {
        "fp16": 16,
        "bf16": 16,
        "int8": 8.125,
        "int4": 4.125,
        "sign": 1.125,
        "top-0.1%": 0.0325,
    }.items(),
)
def test_payloads_are_packed(name, bits):
    assert 8 * CODECS[name].size(2**20) / 2**20 == pytest.approx(bits, rel=0.002)


@every_codec
def test_the_reference_runs_on_a_device_that_cannot_be_read(codec):
    grad, residual = torch.empty(2, 1000, device="meta")
    payloads = torch.empty(2, codec.size(1000), dtype=torch.uint8, device="meta")
    gain = torch.empty((), device="meta")
    codec.encode(reference, Feed(grad=grad, residual=residual, gain=gain), payloads[0])
    codec.decode(reference, payloads, grad, gain)
    assert grad.is_meta


@given(seed=st.integers(0, 2**32 - 1))
def test_a_garbled_sparse_payload_writes_nothing_outside_the_tensor(seed):
    codec, arena = Largest(0.3), torch.zeros(400_000)
    random = torch.Generator().manual_seed(seed)
    payloads = torch.randint(256, (2, codec.size(70_000)), generator=random, dtype=torch.uint8)
    codec.decode(fused, payloads, arena[100_000:170_000], 1.0)
    assert not arena[:100_000].any()
    assert not arena[170_000:].any()
