"""CPU kernels in Numba."""

import torch

from thinwire.kernels.cpu.fused import *  # noqa: F403
from thinwire.kernels.cpu.small_kernels import *  # noqa: F403
from thinwire.kernels.interface import at_once

NAME = "numba"
FLOATS = (torch.float32,)
together = at_once
