"""The loops, which are those of an ordinary DDP script. They run on every rank."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

import thinwire
from quality import data, models
from quality.data import Data, Samples

Optimizers = Callable[[nn.Module], list[Optimizer]]
CONTROL = "ddp"
"""In place of a method: DDP as it comes, without thinwire."""


@dataclass
class Run:
    method: str
    seed: int
    wires: list[thinwire.Wire] = field(default_factory=list)
    nets: list[nn.Module] = field(default_factory=list)

    def wrap(self, net: nn.Module, optimizers: list[Optimizer]) -> DistributedDataParallel:
        model = DistributedDataParallel(net)
        self.nets.append(net)
        if self.method != CONTROL:
            self.wires.append(thinwire.compress(model, self.method, optimizer=optimizers))
        return model

    def batches(self, samples: Samples, size: int) -> Iterator[Samples]:
        """This rank's part of each batch. A seed gives every method the same ones."""
        draws = torch.Generator().manual_seed(1000 * self.seed + dist.get_rank())
        shape = (size // dist.get_world_size(),)
        while True:
            yield samples.at(torch.randint(len(samples.inputs), shape, generator=draws))


@dataclass(frozen=True, kw_only=True)
class Supervised:
    data: Callable[[], Data]
    model: Callable[[], nn.Module]
    optimizers: Optimizers
    steps: int
    batch_size: int
    """For one step, over all ranks and passes."""
    passes: int = 1
    """Backward passes a step. All but the last are under `no_sync()`."""
    clip: float | None = None
    has_unlike_data: bool = False
    """Whether each rank has classes of its own."""

    def __call__(self, run: Run) -> float:
        """The held-out loss of this rank's model, as the loop leaves it."""
        net, held_out = self.train(run).eval(), self.data().held_out
        with torch.no_grad():
            return float(_loss(net, held_out))

    def train(self, run: Run) -> nn.Module:
        samples = self.data().train
        if self.has_unlike_data:
            samples = samples.at(samples.targets % dist.get_world_size() == dist.get_rank())
        torch.manual_seed(run.seed)
        optimizers = self.optimizers(net := self.model())
        model = run.wrap(net, optimizers)
        batches = run.batches(samples, self.batch_size // self.passes)
        for _ in _scheduled(optimizers, self.steps):
            net.zero_grad()
            for left in reversed(range(self.passes)):
                with model.no_sync() if left else contextlib.nullcontext():
                    (_loss(model, next(batches)) / self.passes).backward()
            if self.clip:
                nn.utils.clip_grad_norm_(net.parameters(), self.clip)
            for optimizer in optimizers:
                optimizer.step()
        return net


@dataclass(frozen=True, kw_only=True)
class Adversarial:
    """A GAN. The generator's pass leaves gradients in the discriminator, which are discarded."""

    optimizers: Optimizers
    steps: int
    batch_size: int

    def __call__(self, run: Run) -> float:
        """The sliced Wasserstein distance from the generator's images to held-out ones."""
        torch.manual_seed(run.seed)
        nets = models.generator(), models.discriminator()
        [generating], [judging] = map(self.optimizers, nets)
        generator, discriminator = map(run.wrap, nets, ([generating], [judging]))
        batches = run.batches(data.images().train, self.batch_size)
        torch.manual_seed(1000 * run.seed + dist.get_rank())
        for _ in _scheduled([generating, judging], self.steps):
            real = next(batches).inputs.flatten(1)
            fake = generator(torch.randn(len(real), models.NOISE))
            is_real = torch.cat([torch.ones(len(real), 1), torch.zeros(len(real), 1)])
            judging.zero_grad()
            verdicts = discriminator(torch.cat([real, fake.detach()]))
            binary_cross_entropy_with_logits(verdicts, is_real).backward()
            judging.step()
            generating.zero_grad()
            binary_cross_entropy_with_logits(discriminator(fake), is_real[: len(real)]).backward()
            generating.step()
        return _distance_to(data.images().held_out.inputs.flatten(1), nets[0])


def _scheduled(optimizers: list[Optimizer], steps: int) -> Iterator[None]:
    """The rate rises over the first twentieth of the steps, and falls to 0 over the second half."""

    def share(step: int) -> float:
        return min(20 * (step + 1) / steps, 1, 2 * (1 - step / steps))

    schedules = [LambdaLR(optimizer, share) for optimizer in optimizers]
    for _ in range(steps):
        yield
        for schedule in schedules:
            schedule.step()


def _loss(model: nn.Module, samples: Samples) -> Tensor:
    return cross_entropy(model(samples.inputs).flatten(0, -2), samples.targets.flatten())


@torch.no_grad()
def _distance_to(real: Tensor, generator: nn.Module) -> float:
    draws = torch.Generator().manual_seed(0)
    fake = generator(torch.randn(len(real), models.NOISE, generator=draws))
    directions = nn.functional.normalize(torch.randn(128, real.shape[1], generator=draws))
    ours, theirs = ((directions @ images.T).sort().values for images in (fake, real))
    return float((ours - theirs).square().mean().sqrt())
