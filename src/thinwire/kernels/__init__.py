"""The hot loops, in back ends that write the same bytes."""

import functools
import os

import torch

from thinwire.errors import ThinwireError, UsageError, warn
from thinwire.kernels import reference
from thinwire.kernels.interface import Drift, Feed, Kernels, Momentum

__all__ = ["Drift", "Feed", "Kernels", "Momentum", "kernels_for"]


def kernels_for(device: torch.device) -> Kernels:
    """The fastest back end for `device`, or the one that THINWIRE_KERNELS forces."""
    forced = os.environ.get("THINWIRE_KERNELS", "")
    if forced not in ("", "numba", "reference"):
        raise UsageError(f"THINWIRE_KERNELS is {forced!r}; choose from: numba, reference")
    if forced == "numba" and device.type != "cpu":
        raise UsageError(f"THINWIRE_KERNELS=numba needs CPU tensors, but the model is on {device}")
    if forced == "reference" or device.type != "cpu":
        return reference
    return _numba_kernels(required=bool(forced))


@functools.cache
def _numba_kernels(*, required: bool) -> Kernels:
    try:
        from thinwire.kernels import cpu
    except Exception as error:  # A Numba that mismatches NumPy or LLVM fails in many ways.
        problem = f"Numba failed to load ({type(error).__name__}: {error})"
        if required:
            raise ThinwireError(f"THINWIRE_KERNELS=numba, but {problem}") from error
        warn(f"{problem}; using the slower reference kernels. Try `pip install --upgrade numba`.")
        return reference
    return cpu
