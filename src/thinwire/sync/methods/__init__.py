"""The named methods. Each is a short preset over a reducer, update rules, or both."""

from thinwire.sync.methods import automatic, baselines, core, updates
from thinwire.sync.methods.options import Method

METHODS: dict[str, type[Method]] = {
    method.name: method
    for method in (
        automatic.Auto,
        *(core.Dense, core.FP16, core.BF16, core.Int8, core.Int4, core.Sign),
        *(core.TopK, core.DGC, core.PowerSGD),
        *(updates.Thin, updates.DiLoCo, updates.SparseLoCo, updates.DeMo, updates.OneBitAdam),
        *(baselines.RandomK, baselines.Threshold, baselines.SignSGD, baselines.Signum),
        *(baselines.EFSignSGD, baselines.OneBit, baselines.QSGD, baselines.TernGrad),
        *(baselines.Natural, baselines.Adaq, baselines.Sketch, baselines.U8bit),
        baselines.INCEPTIONN,
    )
}
