"""A stock DDP script that knows nothing of thinwire.

thinwire run -n 2 --compress int4 examples/ddp.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
net = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 4))
model = DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)

for _ in range(300):
    inputs = torch.randn(64, 64)
    loss = nn.functional.cross_entropy(model(inputs), inputs[:, :4].argmax(dim=1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

if dist.get_rank() == 0:
    print(f"loss {loss.item():.4f}")
dist.destroy_process_group()
