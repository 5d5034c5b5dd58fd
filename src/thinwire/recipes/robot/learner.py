"""One network in training."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import thinwire


class Learner:
    """A network, its slowly following copy, and what trains it."""

    def __init__(self, net: nn.Module, lr: float, tau: float, clip: float) -> None:
        self.net, self.target = net, copy.deepcopy(net).requires_grad_(False).eval()
        self.weights = list[Tensor](net.parameters())
        self._target_weights = list[Tensor](self.target.parameters())
        self.optimizer = torch.optim.Adam(self.weights, lr, fused=True)
        self.lr, self._tau, self._clip = lr, tau, clip
        self.synchronised = net
        self.wire: thinwire.Wire | None = None

    def share(self, spec: str) -> None:
        self.synchronised = DistributedDataParallel(self.net, gradient_as_bucket_view=True)
        self.target.load_state_dict(self.net.state_dict())
        self.wire = thinwire.compress(self.synchronised, spec, optimizer=self.optimizer)

    @contextmanager
    def frozen(self) -> Iterator[None]:
        for weight in self.weights:
            weight.requires_grad = False
        yield
        for weight in self.weights:
            weight.requires_grad = True

    def step(self) -> None:
        if self._clip:
            nn.utils.clip_grad_value_(self.weights, self._clip, foreach=True)
        self.optimizer.step()
        for weight in self.weights:
            weight.grad = None

    @torch.no_grad()
    def update_target(self) -> None:
        torch._foreach_lerp_(self._target_weights, self.weights, self._tau)
