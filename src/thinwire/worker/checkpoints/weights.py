"""A model's weights as one plain safetensors file."""

import os
from pathlib import Path

from torch import Tensor, nn

from thinwire.basics import files, tensor_files
from thinwire.errors import ThinwireError, UsageError
from thinwire.worker.checkpoints.names import plain_state


def write_weights(
    path: str | os.PathLike[str], model: nn.Module, metadata: dict[str, str] | None = None
) -> None:
    """Save a model's weights as safetensors. A kill or a full disk leaves the old file.

    Args:
        path: The file. Only one rank should write it.
        model: It may be wrapped or compiled. If it has a wire, call this under `wire.synced()`.
        metadata: Text for the file's header, such as what it takes to build the model again.
    """
    path = Path(path)
    weights = {name: each for name, each in plain_state(model).items() if isinstance(each, Tensor)}
    if path.is_dir():
        raise UsageError(f"{path} is a folder; give a file's name, such as model.safetensors")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(path) as partial:
            tensor_files.write_tensors(partial, weights, {"format": "pt", **(metadata or {})})
    except OSError as error:
        raise ThinwireError(f"cannot save {path}: {error.strerror}") from None
