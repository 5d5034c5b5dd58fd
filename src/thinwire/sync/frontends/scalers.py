"""Find the `GradScaler` of a script that never passes it to thinwire."""

import functools
from typing import Any

import torch
from torch.amp import GradScaler

from thinwire.sync.torch_internals import after_backward

_in_use: GradScaler | None = None


def scaler_in_use() -> GradScaler | None:
    """Within a backward pass: the scaler whose scaled loss it started from, if there is one."""
    return _in_use


@functools.cache
def follow_scalers() -> None:
    """Keep `scaler_in_use` up to date from now on."""
    scale = GradScaler.scale

    @functools.wraps(scale)
    def scale_and_follow(scaler: GradScaler, outputs: Any) -> Any:
        def enter(_: object) -> None:
            _use(scaler)
            after_backward(lambda: _use(None))

        scaled = scale(scaler, outputs)
        for loss in scaled if isinstance(scaled, list | tuple) else [scaled]:
            if isinstance(loss, torch.Tensor) and loss.requires_grad:
                loss.register_hook(enter)
        return scaled

    GradScaler.scale = scale_and_follow  # type: ignore[method-assign,assignment]


def _use(scaler: GradScaler | None) -> None:
    global _in_use
    _in_use = scaler
