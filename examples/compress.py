"""Compression in one line of your own script. It runs under python, torchrun or thinwire run.

thinwire run -n 2 examples/compress.py
"""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import thinwire

job = thinwire.init()
net = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 4))
model = DistributedDataParallel(net.to(job.device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
wire = thinwire.compress(model, "dgc:density=0.01", optimizer=optimizer)

for _ in range(300):
    inputs = torch.randn(64, 64, device=job.device)
    loss = nn.functional.cross_entropy(model(inputs), inputs[:, :4].argmax(dim=1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

if job.rank == 0:
    print(f"loss {loss.item():.4f}, {wire.stats().ratio:.0f}× fewer bytes, {job.world_size} ranks")
