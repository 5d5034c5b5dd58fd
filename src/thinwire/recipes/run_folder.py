"""What a recipe leaves behind: a model file and metrics, never written over."""

import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor, nn

from thinwire.comm import control, membership
from thinwire.diagnose.explain import BAD_SAMPLES
from thinwire.errors import ThinwireError, UsageError
from thinwire.terminal import say
from thinwire.worker import metrics
from thinwire.worker.checkpoints.weights import write_weights

FORMAT = 1
MODEL, BEST = "model.safetensors", "best.safetensors"
AFRESH = "--fresh moves that run aside and starts again"

_AS_BY_FAIRSEQ = "checkpoint*.pt"
_RECORDS = (metrics.LINES, metrics.EVENTS, BAD_SAMPLES)


def on_rank_0(action: Callable[[], object]) -> None:
    """If it fails, as on a full disk, every rank raises its error, and none is left waiting."""

    def attempt() -> None:
        if membership.current().rank == 0:
            action()

    control.together(attempt)


def move_aside(folder: Path, checkpoints: Sequence[str] = ()) -> None:
    """The oldest checkpoint goes first, so that a kill midway leaves a run that resumes."""
    _move_aside(folder, [*checkpoints, *_model_names(folder), *_RECORDS], "run")


def move_models_aside(folder: Path) -> None:
    _move_aside(folder, _model_names(folder), "models")


def _model_names(folder: Path) -> list[str]:
    return [MODEL, BEST, *sorted(path.name for path in folder.glob(_AS_BY_FAIRSEQ))]


def _move_aside(folder: Path, names: Sequence[str], what: str) -> None:
    if earlier := [folder / name for name in names if (folder / name).exists()]:
        candidates = (folder / f"previous-{number}" for number in itertools.count(1))
        aside = next(path for path in candidates if not path.exists())
        try:
            aside.mkdir()
            for path in earlier:
                path.rename(aside / path.name)
        except OSError as error:
            raise ThinwireError(
                f"cannot move the earlier {what} in {folder} aside: {error.strerror}"
            ) from None
        say(f"moved the earlier {what} in {folder} to {aside}")


def save_model(
    folder: Path, model: nn.Module, recipe: str, details: Mapping[str, Any], name: str = MODEL
) -> None:
    header = json.dumps({"format": FORMAT, "recipe": recipe, "details": details})
    write_weights(folder / name, model, {"thinwire": header})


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
