"""A stock DDP script that knows nothing of thinwire: AdamW on a transformer of 1M parameters.

It learns to predict the next byte of Python's standard library.
"""

import argparse
import math
import sysconfig
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

WIDTH, CONTEXT, BATCH, HELD_OUT = 160, 64, 8, 256


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bytes, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, batch_first=True, norm_first=True)
            for _ in range(3)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))
        for table in (self.bytes, self.positions):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, text: Tensor) -> Tensor:
        hidden = self.bytes(text[:, :-1]) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), text[:, 1:].flatten())


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=250)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sgd", action="store_true", help="momentum SGD, without clipping")
    options = parser.parse_args()
    dist.init_process_group("gloo")

    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    text = torch.frombuffer(bytearray(b"".join(map(Path.read_bytes, sources))), dtype=torch.uint8)
    torch.manual_seed(options.seed)
    windows = text.unfold(0, CONTEXT + 1, CONTEXT + 1)
    windows = windows[torch.randperm(len(windows))].long()
    held_out, train = windows[:HELD_OUT], windows[HELD_OUT:]
    draws = torch.Generator().manual_seed(1000 * options.seed + dist.get_rank())

    def share_of_rate(step: int) -> float:
        cosine = (1 + math.cos(math.pi * step / options.steps)) / 2
        return min(20 * (step + 1) / options.steps, cosine)

    model = DistributedDataParallel(Transformer())
    optimizer = (
        torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
        if options.sgd
        else torch.optim.AdamW(model.parameters(), 2e-3, betas=(0.9, 0.95))
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, share_of_rate)
    for _ in range(options.steps):
        optimizer.zero_grad()
        model(train[torch.randint(len(train), (BATCH,), generator=draws)]).backward()
        if not options.sgd:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()

    if dist.get_rank() == 0:
        with torch.no_grad():
            print(f"validation loss {model.module(held_out):.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
