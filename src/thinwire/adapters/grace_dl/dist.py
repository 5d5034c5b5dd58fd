"""`grace_dl.dist`, for scripts that use torch.distributed. See docs/guides/migration.md."""

from thinwire.adapters.grace_dl.base import Communicator, Compressor, Memory
from thinwire.adapters.grace_dl.catalogue import COMPRESSORS, publish

__all__ = ["Communicator", "Compressor", "Memory"]
__path__: list[str] = []  # Its submodules have no files.

publish(__name__, COMPRESSORS)
