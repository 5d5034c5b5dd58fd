"""Accelerate, compressed by one call. `save_state()` and `load_state()` keep the residuals.

thinwire run -n 2 examples/with_accelerate.py
"""

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

from thinwire.adapters.accelerate import compress

torch.manual_seed(0)
accelerator = Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=2)
net = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 4))
model, optimizer, loader = accelerator.prepare(
    net, torch.optim.AdamW(net.parameters()), DataLoader(torch.randn(38400, 64), batch_size=32)
)
wire = compress(accelerator, model, "int4")

for inputs in loader:
    with accelerator.accumulate(model):
        loss = nn.functional.cross_entropy(model(inputs), inputs[:, :4].argmax(dim=1))
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
accelerator.save_state("runs/accelerate")

if wire:
    accelerator.print(f"loss {loss.item():.4f}, {wire.stats().ratio:.1f}× fewer bytes")
accelerator.end_training()
