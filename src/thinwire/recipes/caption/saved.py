"""Model files, which hold all that `test` and `describe` need besides the features."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from thinwire import UsageError
from thinwire.recipes.caption.features import Extraction
from thinwire.recipes.caption.model import MaskedTransformer
from thinwire.recipes.caption.shape import Shape
from thinwire.recipes.caption.vocabulary import Vocabulary
from thinwire.recipes.files import BEST
from thinwire.recipes.model_files import load_model
from thinwire.recipes.options import overridden

RECIPE = "caption"


@dataclass(frozen=True)
class Captioner:
    model: MaskedTransformer
    vocabulary: Vocabulary
    extraction: Extraction | None

    @property
    def details(self) -> dict[str, Any]:
        return {
            "shape": dataclasses.asdict(self.model.shape),
            "words": self.vocabulary.words,
            "extraction": self.extraction and dataclasses.asdict(self.extraction),
        }

    def require(self, flags: object, extraction: Extraction | None) -> None:
        """Sizes may be given again, as the original asks, but they cannot change."""
        shape = self.model.shape
        for name, value in dataclasses.asdict(overridden(shape, flags)).items():
            if value != (own := getattr(shape, name)):
                raise UsageError(
                    f"the model has {name} {own}, and not {value}; leave that flag out"
                )
        if extraction and self.extraction and extraction != self.extraction:
            raise UsageError(
                f"the model was trained on features from `extract {self.extraction}`, and these "
                f"are from `extract {extraction}`"
            )


def load(place: Path) -> Captioner:
    """A run folder stands for its best model."""
    if place.suffix == ".t7":
        raise UsageError(f"{place} is the original's, which holds no vocabulary and cannot be read")
    saved = load_model(place / BEST if (place / BEST).is_file() else place, RECIPE)
    with saved.reading_details() as details, torch.device("meta"):
        sizes = details["shape"]
        shape = Shape(**sizes | {name: tuple(sizes[name]) for name in ("kernel_list", "streams")})
        shape.check()
        vocabulary = Vocabulary(details["words"])
        extraction = details["extraction"] and Extraction(**details["extraction"])
        model = MaskedTransformer(shape, len(vocabulary))
    saved.load_into(model)
    return Captioner(model.eval(), vocabulary, extraction)
