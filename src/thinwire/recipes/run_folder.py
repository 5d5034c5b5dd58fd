"""What a recipe leaves behind: a model file and metrics, never written over."""

import fcntl
import itertools
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from thinwire.errors import ThinwireError, UsageError
from thinwire.terminal import say
from thinwire.worker import metrics

FORMAT = 1
MODEL = "model.safetensors"


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Hold the folder against other jobs, with any earlier run moved aside."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"--run-dir {folder} is a file, not a folder")
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("w") as lock:
        with suppress(OSError):  # Some network file systems have no locks.
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UsageError(
                    f"another job is using {folder}; choose another --run-dir"
                ) from None
        outputs = (folder / name for name in (MODEL, metrics.LINES, metrics.EVENTS))
        if earlier := [path for path in outputs if path.exists()]:
            candidates = (folder / f"previous-{number}" for number in itertools.count(1))
            aside = next(path for path in candidates if not path.exists())
            aside.mkdir()
            for path in earlier:
                path.rename(aside / path.name)
            say(f"moved the earlier run in {folder} to {aside}")
        yield


def save_model(folder: Path, model: nn.Module, recipe: str, details: Mapping[str, Any]) -> None:
    """Replace the model file in one move, so that a kill or a full disk leaves the old one."""
    # Copies, because safetensors refuses tied or channels_last tensors.
    weights = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        for name, tensor in model.state_dict().items()
    }
    header = json.dumps({"format": FORMAT, "recipe": recipe, "details": details})
    partial = folder / f".{MODEL}.partial"
    try:
        with partial.open("wb") as file:
            file.write(safetensors.torch.save(weights, {"thinwire": header}))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(folder / MODEL)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise ThinwireError(f"cannot save {folder / MODEL}: {error.strerror}") from None


@dataclass(frozen=True)
class SavedModel:
    path: Path
    details: dict[str, Any]
    weights: dict[str, Tensor]

    @contextmanager
    def reading_details(self) -> Iterator[dict[str, Any]]:
        try:
            yield self.details
        except ThinwireError:
            raise
        except (LookupError, TypeError, ValueError) as error:
            raise ThinwireError(f"{self.path} has a damaged description ({error!r})") from None

    def load_into(self, model: nn.Module) -> None:
        try:
            model.load_state_dict(self.weights, assign=True)
        except RuntimeError as error:
            first = str(error).splitlines()[1].strip()[:200]
            raise ThinwireError(f"{self.path} does not fit the model: {first}") from None


def load_model(place: Path, recipe: str) -> SavedModel:
    """Read a run folder's model, or a model file."""
    path = place / MODEL if place.is_dir() else place
    if not path.is_file():
        raise UsageError(f"there is no model at {path}; `thinwire {recipe} train` makes one")
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["thinwire"])
            version, maker = header["format"], header.get("recipe")
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ThinwireError(
            f"{path} is cut short, or is not a safetensors file ({error})"
        ) from None
    except (KeyError, TypeError, ValueError):
        raise ThinwireError(f"{path} was not saved by `thinwire {recipe} train`") from None
    if version != FORMAT:
        raise ThinwireError(
            f"{path} has format {version!r}, and this thinwire reads format {FORMAT}; upgrade it"
        )
    if maker != recipe:
        raise UsageError(f"{path} is from the {maker} recipe, not from {recipe}")
    return SavedModel(path, header.get("details"), weights)
