"""PowerSGD: one step of power iteration on each matrix, warm-started from the last."""

import math
from contextlib import ExitStack

import torch
from torch import Tensor

from thinwire.sync.exchange import Exchange, Site, Step
from thinwire.sync.memory import Memory
from thinwire.sync.pipeline import Stages, Until
from thinwire.sync.slots import Bucket, Slot


class LowRank(Exchange):
    """With M = gradient + residual: P = orthonormal(mean(M Q)), Q = mean(Mᵀ P), result P Qᵀ.

    Vectors, and matrices that factors would not halve, travel whole beside P.
    """

    def __init__(self, site: Site, *, rank: int, warmup_steps: int, memory: Memory) -> None:
        super().__init__(site, warmup_steps=warmup_steps)
        self._memory = memory
        self.sets_results_aside = not memory.conserves
        self._rows: dict[Slot, int] = {}
        for slot in site.slots:
            rows = slot.occasion().rows
            columns = slot.numel // rows
            if 2 * rank * (rows + columns) < slot.numel:
                self._rows[slot] = rows
                memory.keep_for(slot)
                seeded = torch.Generator().manual_seed(columns)
                noise = torch.randn(
                    columns, rank, generator=seeded, dtype=torch.float32, device="cpu"
                )
                slot.state.setdefault("q", noise.to(slot.param.device))

    def run(self, bucket: Bucket, step: Step) -> Stages:
        factored = {slot: grad for slot, grad in bucket.grads.items() if slot in self._rows}
        if step.index < self.warmup_steps or not factored:
            # Whole tensors go as float32 wherever they are, or results would depend on buckets.
            with bucket.joined() as flat:
                whole = flat if step.index < self.warmup_steps else flat.float()
                yield from self.site.channel.average(whole)
                flat.copy_(whole)
            return

        with ExitStack() as residuals:
            matrices, lefts = {}, {}
            for slot, grad in factored.items():
                feed = residuals.enter_context(self._memory.feed(slot, grad.float(), step))
                finite = self.site.kernels.accumulate(feed)
                matrices[slot] = feed.residual.view(self._rows[slot], -1)
                lefts[slot] = torch.where(finite, matrices[slot] @ slot.state["q"], math.nan)
            wholes = [grad for slot, grad in bucket.grads.items() if slot not in factored]
            yield from self._average([*lefts.values(), *wholes], Until.NEXT_BUCKET)

            rights = {}
            for slot, matrix in matrices.items():
                # After an overflow on any rank, the result is NaN and the residual keeps all of M.
                finite = lefts[slot].isfinite().all()
                basis = torch.linalg.qr(torch.where(finite, lefts[slot], 0)).Q * finite
                lefts[slot] = torch.where(finite, basis, math.nan)
                rights[slot] = (basis.T @ matrix).T
                # Using this rank's own Q gives the same mean, and residuals that stay bounded.
                matrix.addmm_(basis, rights[slot].T, alpha=-1)
        del matrices, matrix, feed
        yield from self._average(list(rights.values()), Until.LAST_BUCKET)

        for slot, grad in factored.items():
            left, right = lefts[slot] * step.loss_scale, rights[slot]
            result = grad.view(len(left), -1)
            if grad.dtype == torch.float32:
                torch.mm(left, right.T, out=result)
            else:
                result.copy_(left @ right.T)
            _warm_start(slot.state["q"], right)

    def _average(self, tensors: list[Tensor], until: Until) -> Stages:
        flat = torch.cat([tensor.float().flatten() for tensor in tensors])
        yield from self.site.channel.average(flat, until)
        for tensor, mean in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(mean.view(tensor.shape))


def _warm_start(kept: Tensor, right: Tensor) -> None:
    """Keep Q's directions for the next step. A zero column would stay zero for good."""
    directions = right / right.abs().amax(dim=0)
    torch.where(directions.isfinite().all(dim=0), directions, kept, out=kept)
