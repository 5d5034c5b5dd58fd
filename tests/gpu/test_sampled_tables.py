"""Unlike calls of `lockstep`'s kernels in one launch. Gaps would show a stray write."""

import itertools
import math
from unittest import mock

import pytest
import torch

from support.back_ends import DEVICE
from thinwire.kernels import Normalised, Sampling, gpu, layout, reference
from thinwire.kernels.gpu.launching import Kernel

GAP = 3
TILED = [(1, 4100), (8, 33), (9, 8400), (4100, 8), (600, 20), (260, 300), (130, 33), (3, 1)]
PIECES = [  # A matrix, its entries, their sampling, and how many rows they receive.
    ((40, 64), 2560, Sampling(3, 3, 1), 0),
    ((23, 201), 1792, Sampling(7, 1, 2**32 - 1, 448), 3),
    ((1, 77), 77, Sampling(21, 15, 2), 1),
    ((1700, 8), 800, Sampling(200, 63, 3, 12_800), 2),
    ((37, 129), 4773, Sampling(34, 31, 4), 1),
]
on_a_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="too large for the interpreter")


class Inputs:
    """The same for either back end, and in every type in turn."""

    def __init__(self, kernels, first_dtype=0):
        self.kernels, self.device = kernels, DEVICE if kernels is gpu else "cpu"
        self.dtypes = itertools.islice(itertools.cycle(gpu.FLOATS), first_dtype, None)
        self._random, self._made = torch.Generator().manual_seed(0), []

    def noise(self, numel, dtype=torch.float32):
        values = torch.randn(numel + 2 * GAP, generator=self._random).to(dtype)
        taken = dtype if dtype in self.kernels.FLOATS else torch.float32
        self._made.append((values.to(self.device, taken), dtype))
        return self._made[-1][0][GAP:-GAP]

    def rows(self, count, size):
        """Part of a wider matrix, at addresses that are only even."""
        matrix = torch.full((count, size + 4), 7, dtype=torch.uint8, device=self.device)
        self._made.append((matrix, torch.uint8))
        return matrix[:, 2:-2]

    def memory(self):
        return [tensor.cpu().to(dtype) for tensor, dtype in self._made]


def measured(inputs, shapes, edit):
    with inputs.kernels.together():
        for seed, ((rows, columns), dtype) in enumerate(zip(shapes, inputs.dtypes, strict=False)):
            grad = edit(inputs.noise(rows * columns, dtype))
            outs = inputs.noise(rows + columns), inputs.noise(layout.SKETCH)
            inputs.kernels.measure(grad, columns, seed, *outs)
    return inputs.memory()


def stepped(inputs, pieces, poison=None):
    kernels, calls = inputs.kernels, []
    for ((height, columns), numel, sampling, count), dtype in zip(
        pieces, inputs.dtypes, strict=False
    ):
        grad, deviations = inputs.noise(height * columns, dtype), inputs.noise(height + columns)
        steps = Normalised(grad, deviations.abs_(), columns, inputs.noise(1)[0], 1e-8, 3.0)
        rows = inputs.rows(count + 1, layout.sampled_size(numel, *sampling[:2]))
        residuals = [inputs.noise(numel) for _ in rows]
        if poison:
            residuals[0][:64] = grad[-64:] = poison
        calls.append((residuals, inputs.noise(numel, dtype), steps, rows, sampling))
    with kernels.together():
        for residuals, _, steps, rows, sampling in calls:
            for residual, row in zip(residuals[:-1], rows[:-1], strict=True):
                kernels.encode_sampled(residual, steps, 1.7, rows[:0], sampling, row)
    with kernels.together():
        for residuals, _, steps, rows, sampling in calls:
            kernels.encode_sampled(residuals[-1], steps, 3.0, rows[:-1], sampling, rows[-1])
    with kernels.together():
        for residuals, weights, steps, rows, sampling in calls:
            kernels.add_sampled(residuals[0], 1.0, steps, rows[1:], -1.0, sampling)
            kernels.add_sampled(weights, 0.99, None, rows, inputs.noise(1)[0], sampling)
    return inputs.memory()


def assert_as_the_reference(trial, *arguments, first_dtype=0):
    found, expected = (trial(Inputs(each, first_dtype), *arguments) for each in (gpu, reference))
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.fixture
def launch():
    with mock.patch.object(Kernel, "launch", autospec=True, side_effect=Kernel.launch) as spy:
        yield spy


def test_tiles_of_every_shape_count_each_entry_once(launch):
    """Small whole numbers add up the same in any order."""
    assert_as_the_reference(measured, TILED, lambda grad: grad.mul_(4).round_())
    assert launch.call_count == 2


def test_a_matrix_measures_the_same_whatever_shares_its_launch():
    grad, results = Inputs(gpu).noise(130 * 131), []
    for others in (0, 2):
        squares, sketches = (
            torch.empty(others + 1, n, device=DEVICE) for n in (261, layout.SKETCH)
        )
        with gpu.together():
            for outs in zip(squares, sketches, strict=True):
                gpu.measure(grad if others else grad.clone(), 131, 5, *outs)
        results.append(torch.cat([squares[-1], sketches[-1]]))
    assert torch.equal(*results)


@pytest.mark.parametrize("first_dtype", range(len(gpu.FLOATS)))
def test_pieces_get_the_references_bits(first_dtype, launch):
    assert_as_the_reference(stepped, PIECES, first_dtype=first_dtype)
    assert launch.call_count == 3


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_overflows_spread_as_in_the_reference(poison):
    assert_as_the_reference(stepped, [((9, 70), 630, Sampling(3, 3), 1)] * 2, poison)


@on_a_gpu
def test_an_embedding_beside_small_tensors():
    large = (50_257, 768)
    assert_as_the_reference(measured, [large, *TILED], torch.Tensor.sign_, first_dtype=1)
    pieces = [(large, math.prod(large), Sampling(28, 7), 1), *PIECES]
    assert_as_the_reference(stepped, pieces, first_dtype=1)
