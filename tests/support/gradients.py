"""Awkward gradients, and one codec's round trip."""

import os

import torch
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from thinwire.kernels import Feed

PATTERNS = {
    "normal": lambda x: x,
    "zero": torch.zeros_like,
    "tied": torch.sign,
    "constant": torch.ones_like,
    "negative": lambda x: -x.abs(),
    "heavy-tailed": lambda x: x**7,
    "rising": lambda x: x.abs().sort().values,
    "mostly zero": lambda x: x * (x > 3),
    "periodic": lambda x: x * (1 + 100 * (torch.arange(len(x)) % 256 == 0)),
}


def gradient(numel, pattern="normal", scale=1.0, seed=0):
    values = torch.randn(numel, generator=torch.Generator().manual_seed(seed))
    return PATTERNS[pattern](values) * scale


# Triton's interpreter takes seconds for a long one, so there those are left to fixed examples.
LONGEST = 5_000 if os.environ.get("TRITON_INTERPRET") else 150_000
EDGES = [size for size in (1, 2, 63, 64, 65, 127, 128, 129, 65_536, 65_537) if size <= LONGEST]
gradients = st.builds(
    gradient,
    st.sampled_from(EDGES) | st.integers(1, LONGEST),
    st.sampled_from(list(PATTERNS)),
    st.sampled_from([1e-30, 1e-6, 1.0, 1e6, 1e20]),
    st.integers(0, 99),
)


def encode(codec, kernels, grad, residual, **feed):
    payload = torch.zeros(codec.size(len(grad)), dtype=torch.uint8)
    used = codec.encode(kernels, Feed(grad=grad.clone(), residual=residual, **feed), payload)
    return payload if used is None else used


def decode(codec, kernels, payloads, numel, weight=1.0):
    out = torch.zeros(numel)
    codec.decode(kernels, pad_sequence(payloads, batch_first=True), out, weight)
    return out


def round_trip(codec, kernels, grad, residual):
    return decode(codec, kernels, [encode(codec, kernels, grad, residual)], len(grad))
