"""Note each training step of an unedited script, for `thinwire compare`.

The file gets a JSON object a line. A later line for the same step replaces the earlier one.
"""

import functools
import os
import random
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from thinwire.data.cache.watching import note_opened
from thinwire.errors import UsageError
from thinwire.launch.in_rank import tracing
from thinwire.sync import torch_internals
from thinwire.sync.events import Listener
from thinwire.sync.wire import Wire
from thinwire.terminal import report


class Meter(Listener):
    """A step is an optimizer step, taken or skipped, that follows a DDP model's forward pass."""

    def __init__(
        self, path: Path, interface: str | None, trace: Path | None, *, must_compress: bool = False
    ) -> None:
        """`must_compress` refuses a model with a hook of its own, which would hide the method."""
        self._path, self._interface, self._trace = path, interface, trace
        self._must_compress = must_compress
        self._wires: dict[int, Wire] = {}
        self._step, self._is_under_way, self._is_in_backward = 0, False, False
        self._bytes_before: int | None = None
        self._started: float | None = None
        self._losses: list[Tensor] = []
        self._loss: float | None = None
        self._scaled: tuple[object, object] = (None, None)
        self._shapes: set[torch.Size] = set()
        self._gpus: set[torch.device] = set()

    def install(self) -> None:
        _around(DistributedDataParallel, "__init__", self._wrap_model)
        _around(torch.autograd, "backward", self._backward)
        _around(torch.amp.GradScaler, "scale", self._scale)
        _around(torch.amp.GradScaler, "update", self._update_scale)
        # These open files in compiled code, where no hook sees it.
        _around(torch, "save", self._save)
        _around(safetensors.torch, "save_file", self._save)
        _around(safetensors.torch, "load_file", _load)
        self.listen()

    def _wrap_model(self, wrap: Callable[..., None], ddp: Any, *args: Any, **kwargs: Any) -> None:
        wrap(ddp, *args, **kwargs)
        self._shapes = {each.shape for each in ddp.parameters() if each.requires_grad}
        self._gpus |= {each.device for each in ddp.parameters() if each.is_cuda}
        if self._started is None:
            # Until the others have the first weights, some are still queued at this interface.
            self._await_gpus()
            dist.barrier(ddp.process_group)

    def after_attach(self, wire: Wire) -> None:
        if ddp := wire.frontend.ddp:
            self._wires[id(ddp.module)] = wire  # A model that is wrapped again keeps its counters.
        if (stats := wire.stats()).kernels == "numba" and stats.spec != "dense":
            import numba

            numba.njit(lambda: 0)()  # Its set-up would be timed, if the first step runs no kernel.

    def before_forward(self, ddp: DistributedDataParallel) -> None:
        if not torch.is_grad_enabled():
            return
        if self._started is None:
            wire = self._wires.get(id(ddp.module))
            is_imposed = wire is not None and wire.engine.context.training.discovered
            if self._must_compress and not is_imposed and torch_internals.existing_hook(ddp):
                advice = "Remove that, or pass the method to the script as {method}"
                problem = "the script adds a communication hook, or calls thinwire.compress()"
                sys.exit(report(UsageError(f"{problem}. {advice}")))
            self._await_gpus()
            self._started, self._bytes_before = time.perf_counter(), self._interface_bytes()
        self._is_under_way = True

    def _backward(
        self, backward: Callable[..., None], tensors: Any, *args: Any, **more: Any
    ) -> None:
        root = self._scaled[1] if tensors is self._scaled[0] else tensors
        self._scaled = (None, None)
        is_nested, self._is_in_backward = self._is_in_backward, True
        try:
            backward(tensors, *args, **more)
        finally:
            self._is_in_backward = is_nested
        if self._is_under_way and isinstance(root, Tensor) and root.numel() == 1:
            self._losses.append(root.detach().clone())  # A script may all-reduce it, for a log.

    def _scale(self, scale: Callable[..., Any], scaler: object, outputs: Any) -> Any:
        self._scaled = (scale(scaler, outputs), outputs)
        return self._scaled[0]

    def _update_scale(self, update: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        update(*args, **kwargs)
        if self._losses:  # The scaler skipped the step, as it does all of a run that has diverged.
            self._end_step()

    def step_ended(self, optimizer: Optimizer) -> None:
        self._end_step()

    def _end_step(self) -> None:
        if self._is_under_way:
            self._step, self._is_under_way = self._step + 1, False
            self._loss = sum(loss.item() for loss in self._losses) if self._losses else None
            self._losses.clear()
        self._write()

    def after_exchange(self, wire: Wire) -> None:
        if not self._is_in_backward:  # It is a flush, which belongs to the last step.
            self._write()

    def _save(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        path = args[1] if len(args) > 1 else kwargs.get("f", kwargs.get("filename"))
        note_opened(path, os.O_WRONLY | os.O_TRUNC)
        save(*args, **kwargs)
        saved = args[0] if args else kwargs.get("obj", kwargs.get("tensors"))
        if self._trace and self._step and self._shapes and self._shapes <= _shapes_in(saved):
            file = path if isinstance(path, os.PathLike) else getattr(path, "name", path)
            tracing.note_weights(self._trace, file)

    def _write(self) -> None:
        if not self._step or self._started is None:
            return
        self._await_gpus()
        stats = [wire.stats() for wire in self._wires.values()]
        sent = self._interface_bytes()
        if sent is None or self._bytes_before is None:
            sent = sum(each.bytes_sent for each in stats)
        else:
            sent -= self._bytes_before
        sample = {
            "step": self._step,
            "loss": self._loss,
            "seconds": time.perf_counter() - self._started,
            "bytes": sent,
            "kernels": stats[0].kernels if stats else "",
        }
        tracing.append(self._path, sample)

    def _await_gpus(self) -> None:
        """The host runs ahead of NCCL, and a barrier on gloo does not wait for that."""
        for gpu in self._gpus:
            torch.cuda.synchronize(gpu)

    def _interface_bytes(self) -> int | None:
        if self._interface is None:
            return None
        return psutil.net_io_counters(pernic=True)[self._interface].bytes_sent


def seed_generators(seed: int) -> None:
    """Ranks draw different numbers, as they would without a seed."""
    own = (seed * int(os.environ["WORLD_SIZE"]) + int(os.environ["RANK"])) % 2**32
    random.seed(own)
    np.random.seed(own)
    torch.manual_seed(own)


def _load(load: Callable[..., Any], filename: Any, *args: Any, **kwargs: Any) -> Any:
    note_opened(filename, os.O_RDONLY)
    return load(filename, *args, **kwargs)


def _shapes_in(saved: Any) -> set[torch.Size]:
    if isinstance(saved, torch.nn.Module):
        saved = list(saved.parameters())
    if isinstance(saved, Mapping | list | tuple):
        members = saved.values() if isinstance(saved, Mapping) else saved
        return {shape for member in members for shape in _shapes_in(member)}
    return {saved.shape} if isinstance(saved, Tensor) and not saved.is_nested else set()


def _around(owner: object, name: str, replacement: Callable[..., Any]) -> None:
    """`replacement` gets the original function, and then its arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    setattr(owner, name, wrapper)
