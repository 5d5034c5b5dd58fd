"""Importing this sets Numba up, which takes each new process a second."""

import torch

from thinwire.codecs import Blocks
from thinwire.kernels import Feed, cpu

_feed = Feed(grad=torch.ones(8), residual=torch.zeros(8))
Blocks(8).encode(cpu, _feed, torch.zeros(Blocks(8).size(8), dtype=torch.uint8))
