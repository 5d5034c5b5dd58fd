"""A decoder-only transformer over bytes."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from thinwire import UsageError
from thinwire.recipes.options import require_positive

VOCABULARY = 256
MAX_PARAMETERS = 2 * 10**9
MAX_LAYERS = 1000


@dataclass(frozen=True, kw_only=True)
class Shape:
    """The model's size."""

    layers: int = 3
    """Transformer blocks."""
    width: int = 128
    """Channels in each."""
    heads: int = 4
    """Attention heads, which must divide the width."""
    context: int = 64
    """Bytes that the model sees at once."""

    def check(self) -> None:
        require_positive(self, "layers", "width", "heads", "context")
        if self.width % self.heads:
            raise UsageError(f"--heads {self.heads} does not divide --width {self.width}")
        size = (12 * self.layers * self.width + self.context) * self.width
        if size > MAX_PARAMETERS or self.layers > MAX_LAYERS:
            raise UsageError(
                f"that is {size:,} parameters in {self.layers:,} layers, and this recipe's limits "
                f"are {MAX_PARAMETERS:,} and {MAX_LAYERS:,}"
            )


class ByteTransformer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.context = shape.context
        self.bytes = nn.Embedding(VOCABULARY, shape.width)
        self.positions = nn.Embedding(shape.context, shape.width)
        self.blocks = nn.Sequential(*(_Block(shape) for _ in range(shape.layers)))
        self.norm = nn.LayerNorm(shape.width)
        self.head = nn.Linear(shape.width, VOCABULARY)
        for table in (self.bytes, self.positions):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, text: Tensor) -> Tensor:
        """Logits for the byte after each one."""
        positions = torch.arange(text.shape[1], device=text.device)
        hidden = self.blocks(self.bytes(text) + self.positions(positions))
        return self.head(self.norm(hidden))


class _Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width, self.heads = shape.width, shape.heads
        self.attention_norm = nn.LayerNorm(width)
        self.attention_in = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        mixed = self.attention_in(self.attention_norm(hidden)).unflatten(2, (3, self.heads, -1))
        queries, keys, values = mixed.permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(queries, keys, values, is_causal=True)
        hidden = hidden + self.attention_out(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)
