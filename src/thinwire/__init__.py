"""Train PyTorch models over a slow network.

Names load on first use, so that importing thinwire does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from thinwire.errors import ThinwireError, ThinwireWarning, UsageError

if TYPE_CHECKING:
    from thinwire import methods, testing
    from thinwire.codecs.custom import Codec
    from thinwire.data.cache.mapping import cached_map
    from thinwire.data.loader import DataLoader
    from thinwire.sync.compress import compress
    from thinwire.sync.stats import Stats
    from thinwire.sync.wire import Wire
    from thinwire.worker.checkpoints.checkpoints import Checkpoints
    from thinwire.worker.job import Job, init

__version__ = "0.1.0"

__all__ = [
    "Checkpoints",
    "Codec",
    "DataLoader",
    "Job",
    "Stats",
    "ThinwireError",
    "ThinwireWarning",
    "UsageError",
    "Wire",
    "cached_map",
    "compress",
    "init",
    "methods",
    "testing",
]

_HOMES = {
    "Checkpoints": "worker.checkpoints.checkpoints",
    "Codec": "codecs.custom",
    "DataLoader": "data.loader",
    "Job": "worker.job",
    "Stats": "sync.stats",
    "Wire": "sync.wire",
    "cached_map": "data.cache.mapping",
    "compress": "sync.compress",
    "init": "worker.job",
}


def __getattr__(name: str) -> Any:
    if name in ("methods", "testing"):
        return importlib.import_module(f"thinwire.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'thinwire' has no attribute {name!r}")
    return getattr(importlib.import_module(f"thinwire.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
