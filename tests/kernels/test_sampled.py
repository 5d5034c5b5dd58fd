"""The kernels of `lockstep`."""

import math

import pytest
import torch

from support.back_ends import IS_GPU, IS_TRITON, fused
from thinwire.kernels import Normalised, Sampling, layout, reference

each_back_end = pytest.mark.parametrize("kernels", [fused, reference], ids=lambda each: each.NAME)
SHAPES = [(1, 1), (1, 130), (37, 5), (40, 64), (23, 201)]
CODES = [(1, 1), (3, 3), (7, 1), (16, 3), (21, 7), (70, 63)]
FILLS = [torch.clone, torch.zeros_like, torch.sign, lambda x: x * (x > 2), lambda x: x * 1e-30]


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def steps_of(grad, gain=1.0, limit=math.inf, deviations=None):
    deviations = torch.ones(sum(grad.shape)) if deviations is None else deviations
    return Normalised(grad.flatten(), deviations, grad.shape[1], gain, 1e-8, limit)


def encoded(kernels, residual, steps, sampling, boost=1.0, received=None):
    payload = torch.empty(1, layout.sampled_size(len(residual), *sampling[:2]), dtype=torch.uint8)
    received = payload[:0] if received is None else received
    kernels.encode_sampled(residual, steps, boost, received, sampling, payload[0])
    return payload


def sent(kernels, grad, sampling):
    out = torch.zeros(grad.numel())
    payload = encoded(kernels, out, steps_of(grad), sampling)
    kernels.add_sampled(out, 1.0, None, payload, 1.0, sampling)
    return out.view_as(grad)


@each_back_end
@pytest.mark.parametrize("shape", SHAPES)
def test_measures_are_sums_of_squares_and_a_signed_fold(kernels, shape):
    grad, results = noise(*shape), []
    for each in (kernels, reference):
        squares, sketch = torch.full((sum(shape),), 9.0), torch.full((layout.SKETCH,), 9.0)
        each.measure(grad.flatten(), shape[1], 7, squares, sketch)
        results.append(sketch)
        torch.testing.assert_close(squares, torch.cat([(grad**2).sum(0), (grad**2).sum(1)]))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_a_sketch_is_as_long_as_even_a_constant_gradient():
    squares, sketches = torch.empty(256 + 64), torch.empty(40, layout.SKETCH)
    for seed, sketch in enumerate(sketches):
        reference.measure(torch.ones(256 * 64), 64, 7919 * seed, squares, sketch)
    ratios = sketches.square().sum(dim=1) / (256 * 64)
    assert ratios.mean() == pytest.approx(1, abs=0.06)
    assert ratios.std() < 1.5 * math.sqrt(2 / layout.SKETCH)


@each_back_end
def test_with_every_choice_a_lane_sends_its_largest_at_the_blocks_mean(kernels):
    values = (noise(3, 7, 64).abs() / 8 + 1) * noise(3, 7, 64, seed=1).sign()
    peaks = values.abs().amax(dim=1, keepdim=True)
    expected = (values.abs() == peaks) * values.sign() * peaks.mean(dim=2, keepdim=True)
    found = sent(kernels, values.view(21, 64), Sampling(7, 7, seed=3))
    torch.testing.assert_close(found, expected.view(21, 64), rtol=2**-8, atol=0)


def test_seeds_give_every_entry_its_turn():
    turns = sum(sent(reference, torch.ones(12, 64), Sampling(12, 1, 7919 * s)) for s in range(240))
    assert turns.sum() == 240 * 64
    assert turns.min() > 5


@each_back_end
def test_a_zero_is_never_sent(kernels):
    grad = noise(40, 64) * (noise(40, 64, seed=1) > 1.5)
    grad[:13] = 0
    found = sent(kernels, grad, Sampling(12, 3))
    assert found.any()
    assert not found[grad == 0].any()


@each_back_end
def test_steps_are_divided_by_their_row_and_column_and_limited(kernels):
    grad, deviations, target = noise(9, 70), noise(79).abs() + 0.1, noise(630, seed=2)
    expected = (0.5 * grad / (deviations[70:, None] * deviations[:70] + 1e-8)).clamp(-2, 2)
    expected = 0.9 * target + expected.flatten()
    none = torch.empty(0, layout.sampled_size(630, 3, 3), dtype=torch.uint8)
    steps = steps_of(grad, torch.tensor(0.5), 2.0, deviations)
    kernels.add_sampled(target, 0.9, steps, none, 1.0, Sampling(3, 3))
    torch.testing.assert_close(target, expected)


@each_back_end
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_an_overflow_shows_unless_its_weight_is_zero(kernels, bad):
    residual, sampling = noise(192).index_fill_(0, torch.tensor(70), bad), Sampling(3, 3)
    payload = encoded(kernels, residual, steps_of(torch.zeros(3, 64)), sampling)
    for weight in (1.0, torch.tensor(0.0)):
        kernels.add_sampled(out := torch.zeros(192), 1.0, None, payload, weight, sampling)
        assert bool(out.isnan().any()) == bool(weight)


@pytest.mark.parametrize("code", CODES)
@pytest.mark.parametrize("shape", SHAPES)
def test_back_ends_agree_on_a_whole_tensor_and_on_its_pieces(code, shape):
    numel, block = math.prod(shape), code[0] * layout.GROUP
    widths = {numel, min(8 * block, numel)}
    # Triton's interpreter is slow, so there each code and each shape meets each fill once.
    turn = (CODES.index(code) + SHAPES.index(shape)) % len(FILLS)
    for fill in FILLS[turn : turn + 1] if IS_TRITON and not IS_GPU else FILLS:
        steps = steps_of(fill(noise(*shape)), 0.7, 3.0, noise(sum(shape), seed=1).abs())
        results = []
        for kernels, width in ((reference, numel), *((fused, each) for each in widths)):
            residual, payloads = fill(noise(numel, seed=2)), []
            for start in range(0, numel, width):
                piece, sampling = residual[start : start + width], Sampling(*code, 2**31 + 5, start)
                first = encoded(kernels, piece, steps, sampling, 3.0)
                payloads.append(encoded(kernels, piece, steps, sampling, 1.0, first.repeat(2, 1)))
                rows = torch.cat([first, payloads[-1]])
                kernels.add_sampled(piece, 0.99, steps, rows, torch.tensor(-0.3), sampling)
                kernels.add_sampled(piece, 0.99, None, first, 0.1, sampling)
            results.append((torch.cat(payloads, dim=1), residual))
        for payload, residual in results[1:]:
            assert torch.equal(payload, results[0][0])
            assert torch.equal(residual, results[0][1])
