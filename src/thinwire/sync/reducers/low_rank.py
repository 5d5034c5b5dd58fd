"""PowerSGD: one step of power iteration on each matrix, warm-started from the last."""

import math
from contextlib import ExitStack

import torch
from torch import Tensor

from thinwire.comm.pipeline import Stages, Until
from thinwire.sync.context import Context
from thinwire.sync.params import Key, ParamState, Tensors, joined
from thinwire.sync.reducers.feedback import ErrorFeedback
from thinwire.sync.strategy import Reducer, Step, Traits


class LowRankReducer(Reducer):
    """With M = gradient + residual: P = orthonormal(mean(M Q)), Q = mean(Mᵀ P), result P Qᵀ.

    Vectors, and matrices that factors would not halve, travel whole beside P.
    """

    def __init__(
        self, context: Context, rank: int, feedback: ErrorFeedback, *, warmup_steps: int
    ) -> None:
        super().__init__(context)
        self._feedback, self._warmup_steps = feedback, warmup_steps
        self._rows: dict[ParamState, int] = {}
        for param in context.params:
            rows = param.codec_call().rows
            columns = param.numel // rows
            if 2 * rank * (rows + columns) < param.numel:
                self._rows[param] = rows
                feedback.keep_for(param)
                rng = torch.Generator().manual_seed(columns)
                noise = torch.randn(columns, rank, generator=rng, dtype=torch.float32, device="cpu")
                param.state.setdefault(Key.DIRECTIONS, noise.to(param.tensor.device))
        self.traits = Traits(
            collective="all-reduce",
            feeds_back=bool(self._rows),
            holds_backlog=bool(self._rows),
            sets_results_aside=not feedback.conserves,
            follows_steps=warmup_steps > 0,
        )

    def reduce(self, tensors: Tensors, step: Step) -> Stages:
        factored = {param: grad for param, grad in tensors.items() if param in self._rows}
        if step.index < self._warmup_steps or not factored:
            # Whole tensors go as float32 wherever they are, or results would depend on buckets.
            with joined(tensors) as flat:
                whole = flat if step.index < self._warmup_steps else flat.float()
                yield from self.context.channel.average(whole)
                flat.copy_(whole)
            return

        with ExitStack() as residuals:
            matrices, lefts = {}, {}
            for param, grad in factored.items():
                feed = residuals.enter_context(self._feedback.feed(param, grad.float(), step))
                finite = self.context.kernels.accumulate(feed)
                matrix = matrices[param] = feed.residual.view(self._rows[param], -1)
                lefts[param] = torch.where(finite, matrix @ param.state[Key.DIRECTIONS], math.nan)
            wholes = [grad for param, grad in tensors.items() if param not in factored]
            yield from self._average([*lefts.values(), *wholes], Until.NEXT_BUCKET)

            rights = {}
            for param, matrix in matrices.items():
                # After an overflow on any rank, the result is NaN and the residual keeps all of M.
                finite = lefts[param].isfinite().all()
                basis = torch.linalg.qr(torch.where(finite, lefts[param], 0)).Q * finite
                lefts[param] = torch.where(finite, basis, math.nan)
                rights[param] = (basis.T @ matrix).T
                # Using this rank's own Q gives the same mean, and residuals that stay bounded.
                matrix.addmm_(basis, rights[param].T, alpha=-1)
        del matrices, matrix, feed
        yield from self._average(list(rights.values()), Until.LAST_BUCKET)

        for param, grad in factored.items():
            left, right = lefts[param] * step.loss_scale, rights[param]
            result = grad.view(len(left), -1)
            if grad.dtype == torch.float32:
                torch.mm(left, right.T, out=result)
            else:
                result.copy_(left @ right.T)
            _warm_start(param.state[Key.DIRECTIONS], right)

    def _average(self, tensors: list[Tensor], until: Until) -> Stages:
        flat = torch.cat([tensor.float().flatten() for tensor in tensors])
        yield from self.context.channel.average(flat, until)
        for tensor, mean in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(mean.view(tensor.shape))


def _warm_start(kept: Tensor, right: Tensor) -> None:
    """Keep Q's directions for the next step. A zero column would stay zero for good."""
    directions = right / right.abs().amax(dim=0)
    torch.where(directions.isfinite().all(dim=0), directions, kept, out=kept)
