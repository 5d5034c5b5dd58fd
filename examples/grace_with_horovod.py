"""A GRACE script for patched Horovod. Neither need be installed.

thinwire run -n 2 --compat examples/grace_with_horovod.py
"""

import horovod.torch as hvd
import torch
from grace_dl.torch.communicator.allgather import Allgather
from grace_dl.torch.compressor.topk import TopKCompressor
from grace_dl.torch.memory.residual import ResidualMemory
from torch import nn

hvd.init()
model = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 4))
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
optimizer = hvd.DistributedOptimizer(
    torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9),
    Allgather(TopKCompressor(0.3), ResidualMemory(), hvd.size()),
    named_parameters=model.named_parameters(),
)

for _ in range(300):
    inputs = torch.randn(64, 64)
    loss = nn.functional.cross_entropy(model(inputs), inputs[:, :4].argmax(dim=1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

if hvd.rank() == 0:
    print(f"loss {loss.item():.4f}")
