"""A model's weights as one plain safetensors file."""

from pathlib import Path

from torch import Tensor, nn

from thinwire.basics import files, tensor_files
from thinwire.errors import ThinwireError, UsageError
from thinwire.sync.torch_internals import uncompiled_name


def write_weights(path: Path, model: nn.Module, metadata: dict[str, str]) -> None:
    """Replaced in one move, so that a kill or a full disk leaves the old file."""
    weights = {
        uncompiled_name(name): value
        for name, value in model.state_dict().items()
        if isinstance(value, Tensor)
    }
    if path.is_dir():
        raise UsageError(f"{path} is a folder; give a file's name, such as model.safetensors")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(path) as partial:
            tensor_files.write_tensors(partial, weights, {"format": "pt", **metadata})
    except OSError as error:
        raise ThinwireError(f"cannot save {path}: {error.strerror}") from None
