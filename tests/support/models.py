"""Small models, and checks across ranks."""

import functools
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import thinwire

CORE = ["dense", "fp16", "bf16", "int8", "int4", "sign", "topk", "dgc", "powersgd"]
BASELINES = [
    *("randomk", "threshold", "signsgd", "signum", "efsignsgd", "onebit", "qsgd"),
    *("terngrad", "natural", "adaq", "sketch", "u8bit", "inceptionn"),
]
METHODS = [*CORE, *BASELINES]
"""Those that compress gradients."""
NAMES = [
    *("auto", *CORE, "lockstep"),
    *("thin", "diloco", "sparseloco", "demo", "onebit-adam", *BASELINES),
]
COMPOSED = [
    "topk:scope=global,density=0.05",
    "qsgd:exchange=alltoall,memory=residual",
    "onebit:exchange=broadcast",
    "support.own_codecs:Peaks",
    "dgc:density=0.05;*[1s]=threshold;*2*=powersgd",
]
"""Some of the ways in which methods are put together."""
FORGETFUL = ["signsgd", "signum", "qsgd", "terngrad", "natural"]
"""Those without a residual."""
APART = [
    "thin",
    "thin:exchange=alltoall",
    "diloco:interval=4,outer_lr=0.5",
    "diloco:interval=4,fragments=2,overlap=2,bits=4,outer_lr=0.5",
    "sparseloco:interval=4,density=0.1",
]
"""Those under which ranks' weights differ."""
ON_UPDATES = [*APART, "lockstep", "demo", "onebit-adam:freeze_step=3"]
SMALL_BUCKETS = {"bucket_cap_mb": 0.002}


class Probe(nn.Module):
    """Its gradients are whatever it is given. A None leaves that parameter unused."""

    def __init__(self, *shapes):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(shape) for shape in shapes)

    def forward(self, grads):
        pairs = zip(self.weights, grads, strict=True)
        return sum((weight * grad).sum() for weight, grad in pairs if grad is not None)


def mlp(depth=3, width=48):
    torch.manual_seed(0)
    layers = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.Tanh())]
    return nn.Sequential(*layers)


def noise(shape, step=0, rank=None):
    """Different on each rank, and the same whoever asks."""
    seed = 1000 * step + (dist.get_rank() if rank is None else rank)
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def loss_of(model, step, width=48):
    inputs = noise((16, width), step)
    return (model(inputs).float() - inputs.roll(1, dims=1).tanh()).square().mean()


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.01, weight_decay=0)


class Run:
    """A model under DDP, by default with momentum SGD. Without a spec, DDP is left as it comes."""

    def __init__(self, net, spec, *, scaler=None, sgd=None, optimizer=None, **ddp):
        self.net = net
        self.model = DistributedDataParallel(net, **ddp)
        sgd = functools.partial(torch.optim.SGD, **{"lr": 0.1, "momentum": 0.9} | (sgd or {}))
        self.optimizer = (optimizer or sgd)(net.parameters())
        if spec is None:
            return
        with warnings.catch_warnings():
            if spec in COMPOSED:  # Not every model has a parameter for each of its patterns.
                warnings.filterwarnings("ignore", "no trainable parameter is left")
            self.wire = thinwire.compress(self.model, spec, optimizer=self.optimizer, scaler=scaler)

    def step(self, step, loss=loss_of):
        self.optimizer.zero_grad()
        value = loss(self.model, step)
        value.backward()
        self.optimizer.step()
        return value.item()

    def train(self, steps, loss=loss_of):
        for step in range(steps) if isinstance(steps, int) else steps:
            self.step(step, loss)
        return self

    def exchange(self, grads):
        """One step of a `Probe`. Returns the agreed gradients."""
        self.step(0, lambda model, _: model(grads))
        return [param.grad for param in self.net.parameters()]

    @property
    def weights(self):
        return flat(self.net.parameters())

    @property
    def shared(self):
        with self.wire.synced():
            return self.weights

    @property
    def state(self):
        return self.wire.state_dict()["tensors"]


def flat(tensors):
    return torch.cat([tensor.detach().flatten().float() for tensor in tensors])


def from_every_rank(tensor, group=None):
    rows = [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
    dist.all_gather(rows, tensor.contiguous(), group)
    return torch.stack(rows)


def assert_same_bits(first, second):
    assert torch.equal(first.view(torch.int32), second.view(torch.int32)), (
        (first - second).abs().max()
    )


def assert_ranks_agree(tensor, group=None):
    for row in from_every_rank(tensor, group):
        assert_same_bits(row, tensor)
