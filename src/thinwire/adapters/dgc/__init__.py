"""The package of the DGC paper's code, over thinwire's top-k. See docs/guides/migration.md."""

from thinwire.adapters.dgc.sgd import DGCSGD
from thinwire.adapters.horovod.torch import compression as _compression
from thinwire.adapters.horovod.torch.optimizer import DistributedOptimizer
from thinwire.adapters.import_paths import provide

_COMPRESSION = {
    name: getattr(_compression, name)
    for name in ("Compression", "Compressor", "FP16Compressor", "NoneCompressor")
}

provide(f"{__name__}.optim.sgd", DGCSGD=DGCSGD)
provide(f"{__name__}.optim", DGCSGD=DGCSGD)
provide(f"{__name__}.horovod.compression", **_COMPRESSION)
provide(f"{__name__}.horovod.optimizer", DistributedOptimizer=DistributedOptimizer)
provide(f"{__name__}.horovod", DistributedOptimizer=DistributedOptimizer, **_COMPRESSION)
