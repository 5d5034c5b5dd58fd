"""Whether the weights in a state are finite, so that training can go on from it."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

_RUNNING_STATISTICS = ("running_mean", "running_var")


class Finiteness:
    """Infinities that a model is built with, as in a mask, are no sign of divergence."""

    def __init__(self, models: Mapping[str, nn.Module], states: Mapping[str, Any]) -> None:
        self._models = models
        self._masks = {
            place for place, tensor in self._weights(states) if not math.isfinite(_extent(tensor))
        }

    def holds_for(self, states: Mapping[str, Any]) -> bool:
        extents = ((place, _extent(tensor)) for place, tensor in self._weights(states))
        return all(
            math.isfinite(extent) or (place in self._masks and not math.isnan(extent))
            for place, extent in extents
        )

    def _weights(self, states: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
        for name, state in states.items():
            groups, ignored = list(_groups_of_weights(name, state)), set()
            if (model := self._models.get(name)) is not None and isinstance(state, Mapping):
                # Other buffers may hold anything, such as the worst loss so far.
                buffers = model.named_buffers(remove_duplicate=False)
                ignored = {key for key, _ in buffers if not key.endswith(_RUNNING_STATISTICS)}
                groups = [(name, state)]
            for place, weights in groups:
                for key, value in weights.items():
                    if isinstance(value, Tensor) and key not in ignored:
                        yield f"{place}/{key}", value


def _groups_of_weights(place: str, state: Any) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """The states of models and wires, which a class of the user's may have within its own."""
    if hasattr(state, "_metadata"):
        yield place, state
    elif isinstance(state, Mapping) and {"method", "counters", "tensors"} <= state.keys():
        yield place, state["tensors"]
    elif isinstance(state, Mapping):
        for key, part in state.items():
            yield from _groups_of_weights(f"{place}/{key}", part)


def _extent(tensor: Tensor) -> float:
    """NaN if any entry is, or else the largest magnitude."""
    tensor = tensor.abs() if tensor.is_complex() else tensor
    if not tensor.is_floating_point() or tensor.is_sparse or not tensor.numel():
        return 0.0
    low, high = (tensor if tensor.itemsize > 1 else tensor.float()).detach().aminmax()
    return low.abs().maximum(high.abs()).item()
