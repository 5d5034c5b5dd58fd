"""A job that can be stopped at any moment, and then carries on. `requeue.sbatch` submits it.

thinwire run -n 2 examples/resumable.py --steps 300
"""

import argparse

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import thinwire

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--run-dir", default="runs/resumable")
options = parser.parse_args()

job = thinwire.init()
torch.manual_seed(job.rank)
net = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 4))
model = DistributedDataParallel(net.to(job.device))
optimizer = torch.optim.AdamW(model.parameters())
wire = thinwire.compress(model, "int4", optimizer=optimizer)

# From here on, SIGUSR1 or SIGTERM makes all ranks save at the same step and exit.
saved = thinwire.Checkpoints(options.run_dir, model=model, optimizer=optimizer)
start = saved.restore()
if job.rank == 0:
    print(f"starting from step {start} on {job.world_size} ranks", flush=True)

for step in range(start + 1, options.steps + 1):
    inputs = torch.randn(64, 64, device=job.device)
    loss = nn.functional.cross_entropy(model(inputs), inputs[:, :4].argmax(dim=1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if job.rank == 0 and step == options.steps:
        print(f"loss {loss.item():.4f}, {wire.stats().ratio:.1f}× fewer bytes")
    saved.step(step)
saved.export(f"{options.run_dir}/weights.safetensors")
