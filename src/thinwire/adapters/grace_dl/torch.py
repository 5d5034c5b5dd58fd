"""`grace_dl.torch`, for scripts that use Horovod. See docs/guides/migration.md."""

from thinwire.adapters.grace_dl import compressors
from thinwire.adapters.grace_dl.base import Communicator, Compressor, Memory
from thinwire.adapters.grace_dl.catalogue import COMPRESSORS, publish

__all__ = ["Communicator", "Compressor", "Memory"]
__path__: list[str] = []  # Its submodules have no files.


class QSGDCompressor(compressors.QSGDCompressor):
    """Here the whole tensor shares one norm."""

    def __init__(self, quantum_num: int = 127, bucket_size: int = 0) -> None:
        super().__init__(quantum_num, bucket_size)


publish(__name__, COMPRESSORS | {"qsgd": QSGDCompressor})
