"""One batch of parameters through a step: normalise, exchange, apply."""

import functools
import math
from collections.abc import Generator, Mapping

import torch
from torch import Tensor

from thinwire.comm.pipeline import Until
from thinwire.comm.timing import on_device
from thinwire.kernels import Factor, Normalised
from thinwire.sync.context import Context
from thinwire.sync.params import Key, ParamState, Tensors
from thinwire.sync.updates.lockstep import exchange
from thinwire.sync.updates.lockstep.exchange import Offer, Parts
from thinwire.sync.updates.lockstep.measures import (
    Measures,
    matrix_shape,
    measure,
    readable,
    seed_for,
    statistics_size,
)
from thinwire.sync.updates.lockstep.moments import Moments
from thinwire.sync.updates.lockstep.optimizers import Coefficients
from thinwire.sync.updates.lockstep.plan import Code, Plan
from thinwire.sync.updates.shared_weights import editing

Steps = dict[ParamState, Normalised]

_KNOWN_BATCHES = 64


class Stepper:
    def __init__(
        self, context: Context, plan: Plan, latest: Mapping[ParamState, Coefficients]
    ) -> None:
        """`latest` is read afresh in each call."""
        self._context, self._plan, self._latest = context, plan, latest
        moments = functools.partial(Moments, device=context.device)
        self.moments = functools.lru_cache(_KNOWN_BATCHES)(moments)

    def normalise(
        self, grads: Tensors, measures: Measures, gains: Tensor, *, is_final: bool
    ) -> Generator[Until, None, Steps]:
        """The gradients times their gains. Only a final one stays in the moments."""
        kernels, channel = self._context.kernels, self._context.channel
        plain = {
            param: self._as_it_is(param, grad, gain)
            for (param, grad), gain in zip(grads.items(), gains, strict=True)
            if not self._latest[param].is_taken_over
        }
        if len(plain) == len(grads):
            return plain
        moments, latest = self.moments(tuple(grads)), [self._latest[param] for param in grads]
        table = on_device([(each.sign, each.newest, each.scale) for each in latest], gains.device)
        signs, newest, scales = table.unbind(dim=1)
        gains = gains * signs
        if any(each.l2 for each in latest):
            grads = {
                param: (grad.float() * gain).add_(param.flat_weights(), alpha=each.l2)
                for (param, grad), gain, each in zip(grads.items(), gains, latest, strict=True)
            }
            measures, gains = measure(grads, 0, kernels), torch.ones_like(gains)
        own = moments.updated(measures.squares, gains, newest)
        if is_final:
            moments.store(own)
            if any(self._plan.shares_moments(each.steps) for each in latest):
                yield from moments.share(own, channel)
        deviations = moments.deviations(own, scales, channel.size)
        steps = {}
        for param, each, divisors, gain in zip(grads, latest, deviations, gains, strict=True):
            grad, columns = readable(grads[param], kernels), matrix_shape(param)[1]
            # The most that Adam's own divisor would let one rank's gradient do.
            limit = channel.size / math.sqrt(each.newest * each.scale)
            steps[param] = Normalised(grad, divisors, columns, gain, each.eps, limit)
        return steps | plain

    def exchange(self, steps: Steps, index: int) -> Generator[Until, None, Parts]:
        offers = {}
        for param, each in steps.items():
            sampling, boost, *_ = self._code(param)
            offers[param] = Offer(each, boost, sampling._replace(seed=seed_for(param, index)))
        gathers = self._plan.collective == "all-gather"
        return (exchange.gathered if gathers else exchange.in_two_stages)(self._context, offers)

    def apply(self, steps: Steps, parts: Parts, share: Factor, grad_scale: Factor) -> None:
        """Add the steps to the residuals, and move a share of what was sent on to the weights.

        An optimizer that is to step itself finds that in `.grad`, times the scale it will take out.
        """
        kernels, ranks, taken = self._context.kernels, self._context.channel.size, -share
        weight_for = functools.cache(lambda rate: taken * (rate / ranks))
        with kernels.together():
            for param, pieces in parts.items():
                residual, kept = param.flat(Key.RESIDUAL), self._code(param).kept
                for entries, sampling, _, sent, _ in pieces:
                    kernels.add_sampled(
                        residual[entries], kept, steps[param], sent, taken, sampling
                    )
        with kernels.together() as hold:
            for param, pieces in parts.items():
                latest = self._latest[param]
                target, kept = param.tensor, latest.kept
                weight = weight_for(latest.rate * self._code(param).gain)
                if not latest.is_taken_over:
                    assert param.tensor.grad is not None
                    target, kept, weight = param.tensor.grad, 0.0, weight_for(-grad_scale)
                with hold(editing(param, kernels.FLOATS, target)) as flat:
                    for entries, sampling, agreed, _, received in pieces:
                        kernels.add_sampled(flat[entries], kept, None, agreed, weight, sampling)
                        if len(received):
                            unsent = param.flat(Key.RESIDUAL)[entries]
                            kernels.add_sampled(unsent, 1.0, None, received, share, sampling)

    def _code(self, param: ParamState) -> Code:
        return self._plan.code(param, self._latest[param].content)

    def _as_it_is(self, param: ParamState, grad: Tensor, gain: Tensor) -> Normalised:
        ones, columns = self._ones[: statistics_size(param)], matrix_shape(param)[1]
        return Normalised(readable(grad, self._context.kernels), ones, columns, gain, 0.0, math.inf)

    @functools.cached_property
    def _ones(self) -> Tensor:
        longest = max(map(statistics_size, self._context.params))
        return torch.ones(longest, dtype=torch.float32, device=self._context.device)
