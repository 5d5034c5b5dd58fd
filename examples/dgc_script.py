"""A script for the DGC paper's package. Neither that nor Horovod need be installed.

thinwire run -n 2 --compat examples/dgc_script.py
"""

import horovod.torch as hvd
import torch
from dgc.compression import DGCCompressor
from dgc.horovod.optimizer import DistributedOptimizer
from dgc.memory import DGCSGDMemory
from dgc.optim import DGCSGD
from torch import nn

hvd.init()
model = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 4))
hvd.broadcast_parameters(model.state_dict(), root_rank=0)

compression = DGCCompressor(0.01, DGCSGDMemory(momentum=0.9), warmup_epochs=2)
compression.memory.initialize(model.named_parameters())
compression.initialize((name, p) for name, p in model.named_parameters() if p.dim() > 1)
optimizer = DistributedOptimizer(
    DGCSGD(model.parameters(), lr=0.02, momentum=0.9, weight_decay=1e-4),
    named_parameters=model.named_parameters(),
    compression=compression,
)

for epoch in range(6):
    compression.warmup_compress_ratio(epoch)
    for _ in range(50):
        inputs = torch.randn(64, 64)
        loss = nn.functional.cross_entropy(model(inputs), inputs[:, :4].argmax(dim=1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

if hvd.rank() == 0:
    print(f"loss {loss.item():.4f}")
