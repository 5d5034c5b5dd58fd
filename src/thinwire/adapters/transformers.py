"""Hugging Face's Trainer: `compress(trainer, "int4")`, before `train()`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers
from transformers import Trainer, TrainerCallback

from thinwire.adapters import residuals
from thinwire.adapters.attachment import Attachment, require_ddp, wrap
from thinwire.errors import ThinwireError, UsageError
from thinwire.sync.methods.spec import Spec
from thinwire.sync.wire import Wire

__all__ = ["compress"]

# A callback is never told the folder of a checkpoint, and hears of a save only once the earlier
# checkpoints have been deleted. So the residuals go with the optimizer's state.
_SAVE, _LOAD = "_save_optimizer_and_scheduler", "_load_optimizer_and_scheduler"
_WITH_SHARED_WEIGHTS = ("evaluate", "predict", "save_model")


def compress(trainer: Trainer, method: Spec = "auto") -> "Compression":
    """Compress gradients during `train()`, and keep every rank's residuals in its checkpoints.

    Args:
        trainer: A `Trainer`, or a subclass.
        method: A spec or an object, as for `thinwire.compress()`.

    Returns:
        The callback that it adds, whose `wire` is there once training starts.
    """
    if not isinstance(trainer, Trainer):
        raise UsageError(f"compress() takes a transformers.Trainer, not a {type(trainer).__name__}")
    if any(isinstance(each, Compression) for each in trainer.callback_handler.callbacks):
        raise UsageError("this Trainer is compressed already; call compress() only once")
    if not (hasattr(trainer, _SAVE) and hasattr(trainer, _LOAD)):
        raise ThinwireError(
            f"this thinwire cannot add to the checkpoints of transformers "
            f"{transformers.__version__}; upgrade thinwire"
        )
    require_ddp(trainer.accelerator)
    callback = Compression(trainer, method)
    trainer.add_callback(callback)
    return callback


class Compression(TrainerCallback):
    """What `compress()` adds to a Trainer."""

    def __init__(self, trainer: Trainer, method: Spec) -> None:
        self._attachment = Attachment(
            method,
            for_ddp="Trainer skips DDP for a model that it has evaluated before training, so use "
            "eval_on_start=True instead. Without a GPU, it also needs use_cpu=True",
        )
        self._trainer = trainer
        self._resumes_from: Path | None = None
        wrap(trainer, _SAVE, self._save)
        wrap(trainer, _LOAD, self._load)
        for name in _WITH_SHARED_WEIGHTS:
            wrap(trainer, name, self._attachment.with_shared_weights)

    @property
    def wire(self) -> Wire | None:
        """The latest `train()`'s wire. None before training starts, and without DDP."""
        return self._attachment.wire

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer = self._trainer
        checkpoint, self._resumes_from = self._resumes_from, None
        wire = self._attachment.attach(
            trainer.model_wrapped,
            [trainer.optimizer],
            trainer.accelerator.scaler,
            inherit=not checkpoint,
        )
        self._attachment.refuse_clipping("max_grad_norm", args.max_grad_norm)
        if wire and checkpoint:
            residuals.load_from(checkpoint, wire)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._attachment.flush()

    def _save(self, save: Callable[[str], None], output_dir: str) -> None:
        save(output_dir)
        if self.wire:
            residuals.save_in(Path(output_dir), self.wire)

    def _load(self, load: Callable[[str | None], None], checkpoint: str | None) -> None:
        load(checkpoint)
        self._resumes_from = Path(checkpoint) if checkpoint else None
