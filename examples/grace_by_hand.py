"""A GRACE script that uses torch.distributed, and exchanges each gradient itself.

thinwire run -n 2 --compat examples/grace_by_hand.py
"""

import torch
import torch.distributed as dist
from grace_dl.dist.helper import grace_from_params
from torch import nn

dist.init_process_group("gloo")
grc = grace_from_params(
    {"compressor": "qsgd", "communicator": "alltoall", "world_size": dist.get_world_size()}
)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
torch.manual_seed(1 + dist.get_rank())

for _ in range(300):
    inputs = torch.randn(64, 64)
    loss = nn.functional.cross_entropy(model(inputs), inputs[:, :4].argmax(dim=1))
    optimizer.zero_grad()
    loss.backward()
    for name, param in model.named_parameters():
        param.grad.copy_(grc.step(param.grad, name))
    optimizer.step()

if dist.get_rank() == 0:
    print(f"loss {loss.item():.4f}")
dist.destroy_process_group()
