"""An ordinary Horovod script that knows nothing of thinwire. Horovod need not be installed.

thinwire run -n 2 --compat examples/horovod_script.py
"""

import horovod.torch as hvd
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

hvd.init()
inputs = torch.randn(4096, 64, generator=torch.Generator().manual_seed(0))
dataset = TensorDataset(inputs, inputs[:, :4].argmax(dim=1))
sampler = DistributedSampler(dataset, num_replicas=hvd.size(), rank=hvd.rank())
loader = DataLoader(dataset, batch_size=64, sampler=sampler)

model = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01 * hvd.size(), momentum=0.9)
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
hvd.broadcast_optimizer_state(optimizer, root_rank=0)
optimizer = hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())

for epoch in range(4):
    sampler.set_epoch(epoch)
    for batch, labels in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(batch), labels)
        loss.backward()
        optimizer.step()

mean_loss = hvd.allreduce(loss.detach(), name="loss")
if hvd.rank() == 0:
    print(f"loss {mean_loss.item():.4f}")
