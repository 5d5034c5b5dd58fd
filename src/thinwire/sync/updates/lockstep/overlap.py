"""Start each message as soon as the backward pass has made its gradients."""

from collections import deque
from collections.abc import Callable, Iterable

from torch import Tensor

from thinwire.comm.pipeline import Pipeline, Stages
from thinwire.sync.context import Context
from thinwire.sync.optimizers import WeakHook
from thinwire.sync.params import ParamState, plain_arithmetic
from thinwire.sync.torch_internals import uncompiled

Batch = tuple[ParamState, ...]


class Overlap:
    """Batches leave in one order on all ranks, so one that lacks a gradient holds up the rest."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._params = {param.tensor: param for param in context.params}
        self._is_hooked = False
        self._waiting: deque[tuple[Batch, Stages]] = deque()
        self._ready: set[ParamState] = set()
        self._pipeline = Pipeline()

    def begin(self, batches: Iterable[Batch], send: Callable[[Batch], Stages]) -> None:
        self._waiting = deque((batch, send(batch)) for batch in batches)
        self._ready, self._pipeline = set(), Pipeline()
        if self._waiting and not self._is_hooked:
            self._is_hooked = True  # Only now, so that a front end's hooks begin each pass.
            for tensor in filter(lambda tensor: tensor.requires_grad, self._params):
                handle = tensor.register_post_accumulate_grad_hook(WeakHook(self._note))
                self._context.cleanup.callback(handle.remove)

    def launch_the_rest(self) -> Pipeline:
        while self._waiting:
            self._pipeline.advance(self._waiting.popleft()[1])
        return self._pipeline

    @uncompiled
    def _note(self, tensor: Tensor) -> None:
        self._ready.add(self._params[tensor])
        while self._waiting and self._ready.issuperset(self._waiting[0][0]):
            with plain_arithmetic(tensor.device):
                self._pipeline.start(self._waiting.popleft()[1])
