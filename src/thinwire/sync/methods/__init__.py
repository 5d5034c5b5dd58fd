"""The named methods. Each is a short preset over a codec, a memory and an exchange."""

from thinwire.sync.methods import baselines, core
from thinwire.sync.options import Method

METHODS: dict[str, type[Method]] = {
    method.name: method
    for method in (
        *(core.Dense, core.FP16, core.BF16, core.Int8, core.Int4, core.Sign),
        *(core.TopK, core.DGC, core.PowerSGD),
        *(baselines.RandomK, baselines.Threshold, baselines.SignSGD, baselines.Signum),
        *(baselines.EFSignSGD, baselines.OneBit, baselines.QSGD, baselines.TernGrad),
        *(baselines.Natural, baselines.Adaq, baselines.Sketch, baselines.U8bit),
        baselines.INCEPTIONN,
    )
}
