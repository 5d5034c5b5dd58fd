"""Every private or version-dependent name that this package needs from torch."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist

all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


def timeout_of(group: Any) -> timedelta:
    """How long its collectives wait."""
    try:
        return group._get_backend(group._device_types[0]).options._timeout
    except (AttributeError, IndexError, RuntimeError):
        return dist.default_pg_timeout
