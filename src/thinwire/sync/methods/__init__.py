"""The named methods. Each is a short preset over a reducer, update rules, or both."""

from thinwire.sync.methods import automatic, baselines, lockstep, recommended, updates
from thinwire.sync.methods.options import Method

METHODS: dict[str, type[Method]] = {
    method.name: method
    for method in (
        automatic.Auto,
        *(recommended.Dense, recommended.FP16, recommended.BF16),
        *(recommended.Int8, recommended.Int4, recommended.Sign),
        *(recommended.TopK, recommended.DGC, recommended.PowerSGD),
        lockstep.Lockstep,
        *(updates.Thin, updates.DiLoCo, updates.SparseLoCo, updates.DeMo, updates.OneBitAdam),
        *(baselines.RandomK, baselines.Threshold, baselines.SignSGD, baselines.Signum),
        *(baselines.EFSignSGD, baselines.OneBit, baselines.QSGD, baselines.TernGrad),
        *(baselines.Natural, baselines.Adaq, baselines.Sketch, baselines.U8bit),
        baselines.INCEPTIONN,
    )
}
