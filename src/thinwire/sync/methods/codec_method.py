"""Methods that are a codec, its error feedback and a collective, and which of those go together."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import NoReturn

from thinwire.codecs import KernelCodec
from thinwire.comm.costs import Collective
from thinwire.errors import UsageError
from thinwire.sync.context import Context
from thinwire.sync.methods.options import POSITIVE, Encoding, Method, between, one_of, option
from thinwire.sync.reducers.codec import CodecReducer
from thinwire.sync.reducers.feedback import ErrorFeedback, NoFeedback
from thinwire.sync.reducers.two_stage import TwoStageReducer
from thinwire.sync.strategy import Reducer, Strategy

COLLECTIVES: dict[str | None, Collective | None] = {
    None: None,
    "allreduce": "all-reduce",
    "allgather": "all-gather",
    "broadcast": "broadcast",
    "alltoall": "all-to-all",
}
MEMORIES = one_of("residual", "none")
_EXCHANGES = one_of(*filter(None, COLLECTIVES))


@dataclass(frozen=True, kw_only=True)
class CodecMethod(Method):
    memory: str | None = option(None, MEMORIES, "residual (error feedback) or none")
    beta: float | None = option(None, between(0.0, 1.0), "the residual's decay in each step")
    gamma: float | None = option(None, POSITIVE, "the gradient's weight in the residual")
    exchange: str | None = option(None, _EXCHANGES, _EXCHANGES.wording)

    def __post_init__(self) -> None:
        super().__post_init__()
        codec = self._codec()
        if not self._feeds_back() and (self.beta, self.gamma) != (None, None):
            self._refuse("beta and gamma belong to the residual, so they need memory=residual")
        if self._feeds_back() and codec.votes:
            self._refuse(
                "a vote has no scale and is not the sum of what ranks sent, so a residual cannot "
                "correct it. For signs with error feedback use efsignsgd, onebit or sign"
            )
        if self.exchange == "allreduce" and not codec.summable_as:
            self._refuse(
                "the sum of its payloads is not the payload of the sum, so they cannot be "
                "all-reduced; use allgather"
            )
        if self.exchange == "alltoall" and (codec.summable_as or codec.varies):
            instead = "allreduce, for the same bytes" if codec.summable_as else "allgather"
            self._refuse(f"alltoall does not suit these payloads; use {instead}")
        if self.exchange == "alltoall" and self._needs_feedback() and not self._feeds_back():
            self._refuse(
                "alltoall encodes the sum a second time, and no memory would catch that bias. "
                "Use allgather, or memory=residual"
            )

    @abstractmethod
    def _codec(self) -> KernelCodec: ...

    def _vectors(self) -> KernelCodec | None:
        """For tensors with fewer than two dimensions, if they are treated apart."""
        return None

    def _may_encode_twice(self) -> bool:
        """Whether it goes in two stages where that is cheaper. Baselines stay as published."""
        return False

    def _needs_feedback(self) -> bool:
        codec = self._codec()
        return codec.variance(1) is None and not codec.votes

    def _feeds_back(self) -> bool:
        return self.memory == "residual" if self.memory else self._needs_feedback()

    def _feedback(self) -> ErrorFeedback:
        if not self._feeds_back():
            return NoFeedback()
        return ErrorFeedback(decay=1.0 if self.beta is None else self.beta, gain=self.gamma or 1.0)

    def _encoding(self) -> Encoding:
        return Encoding(self._codec(), self._feedback(), self._feeds_back(), self._needs_feedback())

    def _strategy(self, context: Context) -> Strategy:
        return Strategy(self._reducer(context))

    def _reducer(self, context: Context) -> Reducer:
        codec, feedback, collective = self._codec(), self._feedback(), COLLECTIVES[self.exchange]
        for param in context.params if self._feeds_back() else ():
            if (variance := codec.variance(param.numel) or 0) * feedback.decay**2 >= 1:
                self._refuse(
                    f"on {param.name} its squared error can be {variance:.2g} times the input's, "
                    "so a residual could grow without bound. It is right on average, and needs none"
                )
        # A vote comes out the same either way, and from three ranks up this sends less.
        if not collective and codec.votes and context.channel.size > 2:
            collective = "all-to-all"
        if collective == "all-to-all" and not self._feeds_back():
            return TwoStageReducer(context, codec, feedback=feedback)
        return CodecReducer(
            context,
            codec,
            vectors=self._vectors(),
            feedback=feedback,
            collective=collective,
            may_encode_twice=self._may_encode_twice() and self._feeds_back(),
        )

    def _refuse(self, reason: str) -> NoReturn:
        raise UsageError(f"{self.name}: {reason}")
