"""Dropout from 16 random bits a value. On a CPU, torch's draws 64, and takes 5% of a step."""

import torch
from torch import Tensor, nn


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        dropped = round(self.p * 2**16)
        is_plain_cpu = input.is_cpu and not torch.compiler.is_compiling()
        if not (self.training and is_plain_cpu and 0 < dropped < 2**16):
            return super().forward(input)
        bits = torch.empty(-(-input.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        draws = bits.view(torch.int16)[: input.numel()].view(input.shape)
        # Kept is 1 and dropped is 0. A comparison would give booleans, which convert slowly.
        kept = draws.float().add_(2**15 + 1 - dropped).clamp_(0, 1)
        return input * kept.mul_(2**16 / (2**16 - dropped)).to(input.dtype)
