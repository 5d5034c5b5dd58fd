"""Real data that needs no download: Python's standard library, and Debian's Fashion-MNIST."""

import functools
import gzip
import os
import re
import sysconfig
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import Tensor

FASHION_MNIST = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
CONTEXT = 32
VOCABULARY = 20_000
WORDS_IN_A_LINE = 8
MODULES = 128
_HELD_OUT = 4096


class Samples(NamedTuple):
    inputs: Tensor
    targets: Tensor

    def at(self, index: Tensor | slice) -> "Samples":
        return Samples(self.inputs[index], self.targets[index])


class Data(NamedTuple):
    train: Samples
    held_out: Samples


@functools.cache
def images() -> Data:
    """Fashion-MNIST, from -1 to 1, with its classes."""

    def read(name: str, header: int) -> Tensor:
        content = gzip.decompress((FASHION_MNIST / f"{name}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=header)

    def split(name: str) -> Samples:
        pixels = read(f"{name}-images-idx3", 16).view(-1, 1, 28, 28)
        return Samples(pixels / 127.5 - 1, read(f"{name}-labels-idx1", 8).long())

    return Data(split("train"), split("t10k"))


@functools.cache
def code() -> Data:
    """Stretches of Python, with the byte that follows each of theirs."""
    return _next_bytes(b"".join(path.read_bytes() for path in _modules()))


@functools.cache
def prose() -> Data:
    """The same for English, from Python's language reference."""
    return _next_bytes(" ".join(" ".join(topics.values()).split()).encode())


@functools.cache
def lines() -> Data:
    """The words in a line of Python, with the module that it is from. Rare words tell the most."""
    largest = sorted(_modules(), key=lambda path: -path.stat().st_size)[:MODULES]
    found = [
        (words[:WORDS_IN_A_LINE], module)
        for module, path in enumerate(largest)
        for line in path.read_bytes().splitlines()
        if len(words := re.findall(rb"[A-Za-z_]\w+", line)) > 1
    ]
    counts = Counter(word for words, _ in found for word in words)
    rows = {word: row for row, (word, _) in enumerate(counts.most_common(VOCABULARY - 1), 1)}
    padded = [[rows.get(w, 0) for w in words] + [0] * WORDS_IN_A_LINE for words, _ in found]
    samples = Samples(
        torch.tensor([each[:WORDS_IN_A_LINE] for each in padded]),
        torch.tensor([module for _, module in found]),
    )
    order = torch.randperm(len(found), generator=torch.Generator().manual_seed(0))
    return Data(samples.at(order[2 * _HELD_OUT :]), samples.at(order[: 2 * _HELD_OUT]))


def _modules() -> list[Path]:
    return sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))


def _next_bytes(content: bytes) -> Data:
    """Every tenth stretch is held out, and none overlaps another."""
    text = torch.frombuffer(bytearray(content), dtype=torch.uint8).long()
    stretches = text.unfold(0, CONTEXT + 1, CONTEXT + 1)
    samples = Samples(stretches[:, :-1], stretches[:, 1:])
    is_held_out = torch.arange(len(stretches)) % 10 == 0
    spread = slice(None, None, max(len(stretches) // 10 // 1024, 1))
    return Data(samples.at(~is_held_out), samples.at(is_held_out).at(spread))
