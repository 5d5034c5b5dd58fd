"""Models load with or without their wrappers, in any order and at any depth."""

import itertools
import os

import safetensors.torch
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from support.ranks import on_ranks
from thinwire import Checkpoints

WRAPPERS = (AveragedModel, torch.compile, DistributedDataParallel)
STACKS = [stack for depth in range(4) for stack in itertools.permutations(WRAPPERS, depth)]


class Net(nn.Module):
    """It has a layer of its own that is called `module`, and names that differ only in that."""

    def __init__(self, inner_stack=()):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, 2))
        self.module = nn.Linear(2, 2)
        layers = nn.Sequential(nn.utils.spectral_norm(nn.Linear(2, 2)), nn.BatchNorm1d(2))
        self.part = wrapped(layers, inner_stack)


def wrapped(model, stack):
    for wrapper in stack:
        model = wrapper(model)
    return model


def values(model):
    return [each for key, each in model.state_dict().items() if not key.endswith("n_averaged")]


@on_ranks(1)
def test_any_stack_loads_into_any_other_and_exports_plain_names(workdir):
    os.chdir(workdir)
    for number, stack in enumerate(STACKS):
        other = STACKS[(5 * number + 3) % len(STACKS)]
        for first, second in [
            (wrapped(Net(), stack), Net()),
            (Net(), wrapped(Net(), stack)),
            (Net(stack), wrapped(Net(), other)),
        ]:
            with Checkpoints(folder := f"run-{os.urandom(4).hex()}", model=first) as saved:
                saved.save(1)
                saved.export("weights.safetensors")
            with Checkpoints(folder, model=second) as saved:
                saved.restore()
            (plain := Net()).load_state_dict(safetensors.torch.load_file("weights.safetensors"))
            for loaded in (second, plain):
                torch.testing.assert_close(values(loaded), values(first), rtol=0, atol=0)


def test_an_average_keeps_its_count(workdir):
    first, second = AveragedModel(Net()), AveragedModel(torch.compile(Net()))
    first.n_averaged += 7
    with Checkpoints("run", average=first) as saved:
        saved.save(1)
    with Checkpoints("run", average=second) as saved:
        saved.restore()
    assert second.n_averaged == 7
