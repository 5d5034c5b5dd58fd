"""Watch the script's all-reduces in its first steps, for any that carry gradients.

Those are not compressed in place. The script may have clipped or weighted what it sends, a method
could not tell which of it a step will use, and nothing would overlap the backward pass.
"""

import functools
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakSet

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from thinwire.comm import membership
from thinwire.errors import warn
from thinwire.sync.by_hand import advice, script
from thinwire.sync.by_hand.copies import could_be_gradient, gradients_in
from thinwire.sync.by_hand.script import Call
from thinwire.sync.events import Listener
from thinwire.sync.torch_internals import uncompiled
from thinwire.sync.wire import Wire, wires_of

_STEPS, _CALLS = 8, 10_000
"""It ends after so many optimizer steps, or so many all-reduces."""

_COLLECTIVES = ("allreduce", "allreduce_coalesced")
"""The group's own methods, which every spelling reaches however it was imported."""


class Watch(Listener):
    """It holds each call's largest tensor until the step, by when that has become the gradient."""

    is_optional = True
    optimizers: Iterable[Optimizer] = ()
    """All of the script's, if a launcher follows them."""
    on_uncompressed: Callable[[list[Call], set[Tensor]], None] | None = None
    """It gets the calls, and some of the parameters whose gradients no wire has."""

    def __init__(self) -> None:
        self._originals: dict[str, Any] = {}
        self._wires: WeakSet[Wire] = WeakSet()
        self._steps_left = self._calls_left = 0
        self._reduced: dict[Call, Tensor] = {}
        self._seen: set[Call] = set()
        self._overlooked: set[int] = set()

    def start(self, *wires: Wire) -> None:
        """Only one rank of a machine watches, so that it is said once."""
        self._wires.update(wires)
        self._steps_left, self._calls_left = _STEPS, _CALLS
        if not self._originals and os.environ.get("LOCAL_RANK", "0") == "0":
            for name in _COLLECTIVES:
                self._originals[name] = vars(dist.ProcessGroup)[name]
                setattr(dist.ProcessGroup, name, self._noting(getattr(dist.ProcessGroup, name)))
            self.listen()

    def stop(self) -> None:
        while self._originals:
            setattr(dist.ProcessGroup, *self._originals.popitem())
        self.stop_listening()
        self._wires.clear()
        self._reduced, self._seen, self._overlooked = {}, set(), set()

    def overlook(self, params: Iterable[Tensor]) -> None:
        self._overlooked.update(map(id, params))

    def step_ended(self, optimizer: Optimizer) -> None:
        reduced, self._reduced = self._reduced, {}
        if reduced:
            self._judge(reduced, script.held_by(optimizer, *self.optimizers))
        self._steps_left -= 1
        if self._steps_left <= 0:
            self.stop()

    def _noting(self, collective: Callable[..., Any]) -> Callable[..., Any]:
        @uncompiled
        @functools.wraps(collective)
        def noted(group: dist.ProcessGroup, /, *args: Any, **kwargs: Any) -> Any:
            given = args[0] if args else kwargs.get("tensors", kwargs.get("tensor", ()))
            tensors = [given] if isinstance(given, Tensor) else given
            suspects = [*filter(could_be_gradient, tensors)]
            if suspects and _spans_job(group.size()):
                self._note(max(suspects, key=Tensor.numel).detach())
            return collective(group, *args, **kwargs)

        return noted

    def _note(self, tensor: Tensor) -> None:
        if call := script.call_in(sys._getframe()):
            if tensor.numel() >= self._reduced.get(call, tensor).numel():
                self._reduced[call] = tensor
            # A script that updates its weights by hand has no step to wait for.
            if call not in self._seen and not self._expects_steps():
                self._seen.add(call)
                modules = script.variables(nn.Module).values()
                self._judge({call: tensor}, [p for each in modules for p in each.parameters()])
        self._calls_left -= 1
        if self._calls_left <= 0:
            self.stop()

    def _expects_steps(self) -> bool:
        return any(self.optimizers) or any(wire.training.optimizers for wire in self._wires)

    def _judge(self, reduced: dict[Call, Tensor], trained: list[Tensor]) -> None:
        compressed = [param.tensor for wire in self._wires for param in wire.params]
        params = [p for p in dict.fromkeys(trained + compressed) if id(p) not in self._overlooked]
        found = {call: gradients_in(tensor, params) for call, tensor in reduced.items()}
        if not (calls := [call for call, matches in found.items() if matches]):
            return
        matched = {param for matches in found.values() for param in matches}
        if wires := wires_of(nn.ParameterList(matched)):
            self.overlook(param.tensor for wire in wires for param in wire.params)
            if all(_spans_job(wire.frontend.members.size) for wire in wires):
                is_exchanging = any(wire.stats().steps for wire in wires)
                warn(advice.to_remove(calls, is_exchanging=is_exchanging))
        elif self.on_uncompressed:
            self.overlook(params)
            self.on_uncompressed(calls, matched)


def _spans_job(ranks: int) -> bool:
    """A model that is split among ranks needs sums beside its replicas' mean, in other groups."""
    return ranks == membership.current().size


watch = Watch()
