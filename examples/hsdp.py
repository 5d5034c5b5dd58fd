"""A sharded model with two replicas (HSDP). Only the traffic between replicas is compressed.

thinwire run -n 4 examples/hsdp.py
"""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import thinwire

job = thinwire.init()
shape = (2, job.world_size // 2)
mesh = init_device_mesh(job.device.type, shape, mesh_dim_names=("replicate", "shard"))

torch.manual_seed(0)  # Unlike DDP, FSDP does not copy one rank's weights to the others.
model = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 4))
fully_shard(model[0], mesh=mesh)
fully_shard(model, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
wire = thinwire.compress(model, "int4", optimizer=optimizer)

torch.manual_seed(1 + job.rank)
for _ in range(100):
    inputs = torch.randn(64, 64, device=job.device)
    loss = nn.functional.cross_entropy(model(inputs), inputs[:, :4].argmax(dim=1))
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()

if job.rank == 0:
    print(f"loss {loss.item():.4f}, {wire.stats().ratio:.1f}× fewer bytes between replicas")
