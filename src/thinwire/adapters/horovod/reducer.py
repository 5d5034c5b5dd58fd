"""Collect an optimizer's gradients as they arrive, and exchange them during the backward pass."""

import functools
import weakref
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from thinwire.adapters.horovod.buckets import pack, shaped
from thinwire.adapters.horovod.coordinator import Coordinator
from thinwire.adapters.horovod.lane import Lane
from thinwire.adapters.horovod.requests import Request
from thinwire.adapters.horovod.transfers import Outcome
from thinwire.errors import UsageError, WarnOnce
from thinwire.kernels.interface import Factor
from thinwire.sync.scalers import scaler_in_use
from thinwire.sync.slots import Slot
from thinwire.sync.torch_internals import times_modified
from thinwire.sync.wire import Wire

_hooks = WeakTensorKeyDictionary()
"""Each parameter's hook. A newer optimizer takes it over, whenever the old one is collected."""


class Reducer:
    """Buckets leave in one order. One that is full waits for those before it."""

    def __init__(
        self,
        name: str,
        wire: Wire,
        lane: Lane,
        coordinator: Coordinator,
        *,
        passes: int,
        sparse_as_dense: bool,
        prescale: float,
        postscale: float,
    ) -> None:
        self.wire = wire
        self.passes = passes
        self.is_synchronized = False
        """Whether `.grad` holds an exchange's result that no step has used yet."""
        self._name, self._lane, self._coordinator = name, lane, coordinator
        self._site, self._device = wire._site, wire._host.device
        # On the script's stream, the lane's wait for other ranks would hold the script up too.
        self._stream = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None
        # Hooks on these nodes last only as long as someone holds them.
        edges = (torch.autograd.graph.get_gradient_edge(slot.param) for slot in self._site.slots)
        self._accumulators = [edge.node for edge in edges]
        self._driver = wire._driver(prescale=prescale, postscale=postscale)
        self._buckets = pack(self._site.slots)
        self._places = {
            slot: (number, shaped(slot, flat))
            for number, bucket in enumerate(self._buckets)
            for slot, flat in bucket.grads.items()
        }
        self._keeps_sparse = not sparse_as_dense
        self._sparse_dims: dict[Slot, int] = {}
        self._warn_of_edits = WarnOnce()
        self._failure: BaseException | None = None
        self._left: list[tuple[int, int]] = []
        self._last_task: Future[None] | None = None
        self._reset()
        self._listen()

    @property
    def is_pending(self) -> bool:
        return bool(self._arrivals)

    def synchronize(self) -> None:
        """Put the agreed gradients in `.grad`."""
        if self.is_synchronized and self._left == self._marks():
            return  # A second exchange would feed the result into the residuals.
        edited = [slot for slot, mark in self._taken.items() if mark != _mark(slot)]
        try:
            self._finish()
        finally:
            self._reset()
        self.is_synchronized, self._left = True, self._marks()
        if edited:
            self._warn_of_edits(
                f"the gradient of {edited[0].name} was changed after it had been sent, and the "
                "change is lost. Call optimizer.synchronize() before clipping or unscaling, then "
                "step inside `with optimizer.skip_synchronize():`."
            )

    def settle(self) -> None:
        if self.is_pending:
            self.synchronize()
        self._await_lane()

    def stand_in(self) -> None:
        """Take part in another rank's step with zeros, and leave `.grad` alone."""

        def step() -> None:
            self._begin(None, self._loss_scale())
            for bucket in self._buckets:
                bucket.buffer.zero_()
                for slot in bucket.grads:
                    slot.absent, slot.idle = True, not slot.param.requires_grad
                self._driver.add(bucket)
            self._drain()
            self._driver.deliver()

        self._on_lane(step)

    def _listen(self) -> None:
        arrive, cleanup = weakref.WeakMethod(self._arrive), self._site.cleanup

        def hook(slot: Slot, _: Tensor) -> None:
            if method := arrive():
                method(slot)

        for slot in self._site.slots:
            if earlier := _hooks.get(slot.param):
                earlier.remove()
            handle = slot.param.register_post_accumulate_grad_hook(functools.partial(hook, slot))
            _hooks[slot.param] = handle
            cleanup.callback(handle.remove)

    def _reset(self) -> None:
        self._arrivals: Counter[Slot] = Counter()
        self._taken: dict[Slot, tuple[int, int]] = {}
        self._lacking = [len(bucket.grads) for bucket in self._buckets]
        self._launched = 0
        self._agreed: Future[Outcome] | None = None

    def _arrive(self, slot: Slot) -> None:
        if slot in self._taken:
            raise UsageError(
                f"{slot.name} got a gradient more than backward_passes_per_step={self.passes} "
                "times before step(). Raise that number to accumulate gradients, or call "
                "optimizer.synchronize() before discarding them"
            )
        self.is_synchronized = False
        # Kept, so that a rank which skips a backward pass still scales as the others do.
        self._site.training.scaler = scaler_in_use()
        self._arrivals[slot] += 1
        if self._arrivals[slot] >= self.passes:
            self._take(slot)

    @torch.no_grad()
    def _take(self, slot: Slot) -> None:
        number, place = self._places[slot]
        grad = slot.param.grad
        if grad is None:
            place.zero_()
        elif grad.is_sparse:
            place.copy_(grad.to_dense())
            if self._keeps_sparse:
                self._sparse_dims[slot] = grad.sparse_dim()
        else:
            place.copy_(grad)
        slot.absent = grad is None
        slot.idle = slot.absent and not slot.param.requires_grad
        self._taken[slot] = _mark(slot)
        self._lacking[number] -= 1
        if not self.wire._exchange.runs_users_code:
            self._launch_full_buckets()

    def _launch_full_buckets(self) -> None:
        while self._launched < len(self._buckets) and not self._lacking[self._launched]:
            self._launch()

    def _launch(self) -> None:
        if not self._launched:
            # Nothing is sent before every rank has either begun this step or joined.
            agreed = self._agreed = self._coordinator.submit(Request("step", self._name))
            self._on_lane(functools.partial(self._begin, agreed, self._loss_scale()))
        self._on_lane(functools.partial(self._driver.add, self._buckets[self._launched]))
        self._launched += 1
        if self._launched == len(self._buckets):
            self._on_lane(self._drain)

    def _begin(self, agreed: Future[Outcome] | None, loss_scale: Factor) -> None:
        if agreed:
            agreed.result()
        self._lane.is_mid_step = True
        self._driver.begin(loss_scale)

    def _drain(self) -> None:
        self._driver.drain()
        self._lane.is_mid_step = False

    def _loss_scale(self) -> Factor:
        return self._driver.loss_scale(self._device)

    def _on_lane(self, task: Callable[[], None]) -> None:
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))

        def guarded() -> None:
            if self._failure:  # Its collectives may be out of step with the other ranks' now.
                raise self._failure
            if self._stream is not None:  # Going back to GPU 0 would make a context there.
                torch.cuda.set_device(self._device)
                torch.cuda.set_stream(self._stream)
            try:
                with self._coordinator.within_step(self._name):
                    task()
            except BaseException as error:
                self._failure = error
                raise

        self._last_task = self._lane.run(guarded)

    def _await_lane(self) -> None:
        if self._last_task:
            self._last_task.result()
        if self._stream is not None:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)

    @torch.no_grad()
    def _finish(self) -> None:
        for slot in self._places:
            if slot not in self._taken:
                self._take(slot)
        self._launch_full_buckets()
        if self._agreed is None:
            return  # There is nothing to train.
        self._coordinator.wait(self._agreed, f"the step of {self._name}")
        self._await_lane()
        with torch.autocast(self._device.type, enabled=False):
            self._driver.deliver()
        for slot, (_, result) in self._places.items():
            if not slot.idle:
                self._hand_back(slot, result)

    def _hand_back(self, slot: Slot, result: Tensor) -> None:
        param = slot.param
        if slot in self._sparse_dims:
            param.grad = result.to_sparse(self._sparse_dims[slot])
        elif param.grad is None or param.grad.is_sparse:
            param.grad = torch.empty_like(param).copy_(result)
        else:
            param.grad.copy_(result)

    def _marks(self) -> list[tuple[int, int]]:
        return [_mark(slot) for slot in self._places]


def _mark(slot: Slot) -> tuple[int, int]:
    """Changes when `.grad` is replaced or edited."""
    grad = slot.param.grad
    return (0, 0) if grad is None else (id(grad), times_modified(grad))
