"""Lightning: `Trainer(strategy="ddp", callbacks=[Compression("int4")])`."""

import importlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

from thinwire.adapters import residuals
from thinwire.adapters.attachment import Attachment, not_ddp, wrap
from thinwire.adapters.state_to_rank_0 import SaveRendezvous, gather_states
from thinwire.comm import membership
from thinwire.errors import UsageError, warn
from thinwire.sync.methods.spec import Spec
from thinwire.sync.state.resharding import is_replicated
from thinwire.sync.wire import Wire
from thinwire.terminal import say

__all__ = ["Compression"]

_KEY = "thinwire"
_PATIENCE_SECONDS = 30.0
"""How long a save waits for ranks that may never come. It is written again if they do."""

if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback
else:
    # Lightning comes under two names, and each accepts only callbacks of its own class.
    _bases = []
    for _name in ("lightning.pytorch", "pytorch_lightning"):
        with suppress(ImportError):
            _bases.append(importlib.import_module(_name).Callback)
    if not _bases:
        importlib.import_module("lightning.pytorch")  # For its own error.
    _Callback = type("_Callback", tuple(_bases), {})


class Compression(_Callback):
    """Compress gradients during `fit()`, and keep every rank's residuals in its checkpoints.

    Args:
        method: A spec or an object, as for `thinwire.compress()`.
    """

    def __init__(self, method: Spec = "auto") -> None:
        self._attachment = Attachment(
            method, for_ddp="Give the Trainer strategy='ddp', and devices= the ranks on a machine"
        )
        self._resumes = False
        self._loaded: dict[str, Any] | None = None
        self._during_training = ExitStack()

    @property
    def wire(self) -> Wire | None:
        """The latest `fit()`'s wire. None before training starts, and without DDP."""
        return self._attachment.wire

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        self._resumes, self._loaded = False, None
        kinds = {kind.__name__ for kind in type(trainer.strategy).__mro__}
        if "DeepSpeedStrategy" in kinds or not kinds & {"DDPStrategy", "SingleDeviceStrategy"}:
            raise not_ddp(type(trainer.strategy).__name__)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # There is no DDP model yet, and so no wire.
        if trainer.state.fn == "fit":
            self._resumes, self._loaded = True, checkpoint.get(_KEY)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        wire = self._attachment.attach(
            trainer.model, trainer.optimizers, scaler, inherit=not self._resumes
        )
        self._attachment.refuse_clipping("gradient_clip_val", trainer.gradient_clip_val)
        loaded, self._loaded = self._loaded, None
        if wire:
            membership.current().cpu_group()  # A save cannot count on every rank to make it.
            if self._resumes:
                _restore(wire, loaded, trainer.ckpt_path)
            self._use_shared_weights(trainer)
        self._resumes = False

    def _end_training(self, end: Callable[[], None]) -> None:
        self._attachment.flush()
        self._during_training.close()
        end()

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._loaded:  # A resumed fit that had no step left to take.
            checkpoint[_KEY] = self._loaded
        elif self.wire:
            rendezvous = SaveRendezvous(_PATIENCE_SECONDS)
            checkpoint[_KEY] = _entry(self.wire, from_all=rendezvous.is_complete)
            if not rendezvous.is_complete:
                _complete_later(trainer.strategy, self.wire, rendezvous)

    def _use_shared_weights(self, trainer: Any) -> None:
        """Around all callbacks, some of which swap weights too. None runs in every kind of save."""
        self._during_training.close()
        shared = self._attachment.with_shared_weights
        for owner, name, wrapper in (
            (trainer, "save_checkpoint", shared),
            (trainer.fit_loop.epoch_loop.val_loop, "run", shared),
            (trainer.fit_loop, "on_run_end", self._end_training),
        ):
            _wrap_until_closed(self._during_training, owner, name, wrapper)


def _entry(wire: Wire, *, from_all: bool) -> dict[str, Any]:
    state = wire.state_dict()
    if membership.current().rank != 0:
        state["tensors"] = {k: v for k, v in state["tensors"].items() if not is_replicated(k)}
    return {"format": residuals.FORMAT, "ranks": gather_states(state, from_all=from_all)}


def _complete_later(strategy: Any, wire: Wire, rendezvous: SaveRendezvous) -> None:
    """Lightning writes the file, and then waits at a barrier, which a late rank does reach."""
    writes: list[tuple[dict[str, Any], tuple[Any, ...], dict[str, Any]]] = []
    wrapped = ExitStack()

    def save(write: Callable[..., None], checkpoint: Any, *args: Any, **kwargs: Any) -> None:
        writes.append((checkpoint, args, kwargs))
        write(checkpoint, *args, **kwargs)

    def barrier(wait: Callable[..., None], *name: Any, **keywords: Any) -> None:
        wrapped.close()
        wait(*name, **keywords)
        if rendezvous.end():
            for checkpoint, args, kwargs in writes:
                checkpoint[_KEY] = _entry(wire, from_all=True)
                strategy.save_checkpoint(checkpoint, *args, **kwargs)
            wait(*name, **keywords)
        elif strategy.is_global_zero:
            warn(
                "the other ranks did not join this save, so it holds only rank 0's residuals. "
                "Call trainer.save_checkpoint() on every rank."
            )

    if strategy.is_global_zero:
        say("a checkpoint waits for ranks that have yet to call trainer.save_checkpoint()")
    _wrap_until_closed(wrapped, strategy, "save_checkpoint", save)
    _wrap_until_closed(wrapped, strategy, "barrier", barrier)


def _wrap_until_closed(
    stack: ExitStack, owner: object, name: str, wrapper: Callable[..., Any]
) -> None:
    if earlier := vars(owner).get(name):
        stack.callback(setattr, owner, name, earlier)
    else:
        stack.callback(delattr, owner, name)
    wrap(owner, name, wrapper)


def _restore(wire: Wire, stored: Any, where: object) -> None:
    states = []
    if stored is not None:
        if not isinstance(stored, dict) or "format" not in stored:
            raise UsageError(f"the {_KEY!r} entry in {where} is not one that thinwire wrote")
        residuals.require_format(stored["format"], where)
        states = stored["ranks"]

    def read(rank: int) -> dict[str, Any]:
        alike = {k: v for k, v in states[0]["tensors"].items() if is_replicated(k)}
        return states[rank] | {"tensors": alike | states[rank]["tensors"]}

    residuals.restore(wire, range(len(states)), read, where)
