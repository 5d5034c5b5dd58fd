"""Models that are small enough for hundreds of runs on a laptop."""

import itertools

import torch
from torch import Tensor, nn

from quality import data

_WIDTH = 64
NOISE = 32


class Transformer(nn.Module):
    def __init__(self, blocks: int = 2) -> None:
        super().__init__()
        self.bytes = nn.Embedding(256, _WIDTH)
        self.positions = nn.Parameter(torch.randn(data.CONTEXT, _WIDTH) / 10)
        self.blocks = nn.Sequential(*(_Block() for _ in range(blocks)))
        self.head = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 256))
        nn.init.normal_(self.bytes.weight, std=0.1)

    def forward(self, text: Tensor) -> Tensor:
        return self.head(self.blocks(self.bytes(text) + self.positions))


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_in = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 3 * _WIDTH))
        self.attention_out = nn.Linear(_WIDTH, _WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(_WIDTH),
            nn.Linear(_WIDTH, 4 * _WIDTH),
            nn.ReLU(),
            nn.Linear(4 * _WIDTH, _WIDTH),
        )

    def forward(self, hidden: Tensor) -> Tensor:
        heads = self.attention_in(hidden).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        hidden = hidden + self.attention_out(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


class LowRankAdapter(nn.Module):
    """LoRA (Hu et al., 2021) around a frozen layer."""

    def __init__(self, frozen: nn.Linear, rank: int = 8) -> None:
        super().__init__()
        self.frozen = frozen
        self.down = nn.Linear(frozen.in_features, rank, bias=False)
        self.up = nn.Linear(rank, frozen.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.frozen(inputs) + self.up(self.down(inputs))


def with_adapters(model: nn.Module) -> nn.Module:
    for parent in list(model.requires_grad_(False).modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, nn.Linear):
                setattr(parent, name, LowRankAdapter(layer))
    return model


class BagOfWords(nn.Module):
    """A table of 1.3M entries, whose rows are used as unevenly as words are."""

    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(data.VOCABULARY, _WIDTH, padding_idx=0)
        self.head = nn.Linear(_WIDTH, data.MODULES)
        with torch.no_grad():
            self.table.weight.mul_(0.1)

    def forward(self, words: Tensor) -> Tensor:
        return self.head(self.table(words).sum(dim=1))


def convolutional() -> nn.Module:
    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()]

    return nn.Sequential(*stage(1, 8), *stage(8, 32), nn.Flatten(), perceptron(32 * 49, 64, 10))


def classifier() -> nn.Module:
    return nn.Sequential(nn.Flatten(), perceptron(784, 128, 384, 10))


def pooling_classifier() -> nn.Module:
    return nn.Sequential(nn.AvgPool2d(2), nn.Flatten(), perceptron(196, 64, 64, 10))


def generator() -> nn.Module:
    return nn.Sequential(perceptron(NOISE, 128, 784), nn.Tanh())


def discriminator() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.LeakyReLU(0.2), nn.Linear(128, 1))


def perceptron(*widths: int) -> nn.Module:
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*[part for pair in pairs for part in (nn.Linear(*pair), nn.ReLU())][:-1])
