"""A model's weights as one plain safetensors file."""

from pathlib import Path

from torch import Tensor, nn

from thinwire.basics import files, tensor_files
from thinwire.errors import ThinwireError, UsageError
from thinwire.worker.checkpoints.names import plain_state


def write_weights(path: Path, model: nn.Module, metadata: dict[str, str]) -> None:
    """Replaced in one move, so that a kill or a full disk leaves the old file."""
    weights = {name: each for name, each in plain_state(model).items() if isinstance(each, Tensor)}
    if path.is_dir():
        raise UsageError(f"{path} is a folder; give a file's name, such as model.safetensors")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(path) as partial:
            tensor_files.write_tensors(partial, weights, {"format": "pt", **metadata})
    except OSError as error:
        raise ThinwireError(f"cannot save {path}: {error.strerror}") from None
