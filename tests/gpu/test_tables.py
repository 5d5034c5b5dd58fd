"""Many tensors in one launch: of any type, length and alignment, and none touching another."""

import itertools

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from support.back_ends import DEVICE
from support.gradients import PATTERNS, gradient
from thinwire.codecs import Blocks, Halves, Largest
from thinwire.kernels import Feed, Momentum, gpu, reference
from thinwire.kernels.gpu import selection, sparse

tensors = st.tuples(
    st.sampled_from([1, 31, 33, 128, 1024, 4096, 4097, 8192]) | st.integers(1, 10_000),
    st.sampled_from(list(PATTERNS)),
    st.sampled_from(
        [Halves(torch.float16), *map(Blocks, (8, 4, 1)), *map(Largest, (1e-3, 0.3, 1))]
    ),
)
GAP = 4


def exchanged(kernels, members, dtype, device):
    """Two steps of three ranks. Gaps between the tensors would show a stray write."""
    starts = [*itertools.accumulate((numel + GAP for numel, _, _ in members), initial=GAP)]
    places = [slice(start, start + each[0]) for start, each in zip(starts, members, strict=False)]
    bucket, residuals, velocities = torch.full((3, starts[-1]), 7.0, device=device)
    bucket = bucket.to(dtype) if dtype in kernels.FLOATS else bucket
    residuals, velocities = residuals.clone(), velocities.clone()
    sizes = [codec.size(numel) for numel, _, codec in members]
    payloads = torch.zeros(3, sum(sizes), dtype=torch.uint8, device=device)
    rates = {"decay": torch.tensor(0.9, device=device), "carry": 0.81, "boost": 1.9}
    parts = [*zip(members, places, payloads.split(sizes, dim=1), strict=True)]
    for step in range(2):
        with kernels.together():
            for (numel, pattern, codec), place, rows in parts:
                bucket[place] = gradient(numel, pattern, 1e-3, seed=step).to(dtype)
                momentum = Momentum(velocity=velocities[place], masking=numel % 2 > 0, **rates)
                feed = Feed(
                    grad=bucket[place],
                    residual=residuals[place].mul_(step),
                    gain=0.37,
                    momentum=momentum if isinstance(codec, Largest) and numel % 3 else None,
                )
                codec.encode(kernels, feed, rows[step])
    payloads[2] = payloads[0]
    with kernels.together():
        for (_, _, codec), place, rows in parts:
            codec.decode(kernels, rows, bucket[place], torch.tensor(1 / 3, device=device))
    return [each.cpu() for each in (payloads, residuals, velocities, bucket.to(dtype))]


def assert_as_the_reference(members, dtype):
    found, expected = (
        exchanged(gpu, members, dtype, DEVICE),
        exchanged(reference, members, dtype, "cpu"),
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert torch.equal(ours, theirs)
    assert torch.equal(found[-1].signbit(), expected[-1].signbit())


@pytest.mark.parametrize("dtype", gpu.FLOATS, ids=str)
@given(members=st.lists(tensors, min_size=1, max_size=7))
@example(members=[(8192, "normal", codec) for codec in (Blocks(4), Blocks(1), Largest(0.01))])
def test_a_bucket_gets_the_references_bits(dtype, members):
    assert_as_the_reference(members, dtype)


@pytest.mark.parametrize("pattern", ["normal", "tied", "mostly zero", "rising"])
def test_a_program_selects_from_several_chunks(pattern, monkeypatch):
    """As in a tensor of over 33 million entries."""
    monkeypatch.setattr(sparse, "spans_for", lambda *_: 2)
    numel = 2 * 32 * selection.CHUNK.value + 5000
    assert_as_the_reference([(numel, pattern, Largest(0.002))], torch.float32)


@pytest.mark.skipif(DEVICE != "cuda", reason="too large for the interpreter")
@pytest.mark.parametrize("codec", [Blocks(4), Blocks(1), Largest(0.001), Largest(0.1)], ids=str)
@settings(max_examples=2)
@given(pattern=st.sampled_from(["normal", "mostly zero"]))
def test_a_large_tensor_beside_small_ones(codec, pattern):
    members = [(numel, pattern, codec) for numel in (40_000_000, 77, 3_000_001)]
    assert_as_the_reference(members, torch.bfloat16)
