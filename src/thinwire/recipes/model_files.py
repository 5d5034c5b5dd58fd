"""A recipe's model file: safetensors, whose header says how to build the model again."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor, nn

from thinwire import ThinwireError, UsageError, write_weights
from thinwire.recipes.files import MODEL

FORMAT = 1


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
        is_ours = path.suffix in ("", Path(MODEL).suffix)  # Training makes no other kind of file.
        advice = f"`thinwire {recipe} train` makes one" if is_ours else "check the path"
        raise UsageError(f"there is no model at {path}; {advice}")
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
