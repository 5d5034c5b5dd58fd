"""Model files: ours, which are safetensors under fairseq's names, and fairseq's own."""

import dataclasses
from pathlib import Path
from typing import Any

import torch

from thinwire import ThinwireError, UsageError
from thinwire.recipes.model_files import SavedModel, load_model
from thinwire.recipes.torch_files import is_torch_file
from thinwire.recipes.translate import from_fairseq
from thinwire.recipes.translate.architectures import Shape
from thinwire.recipes.translate.corpus import Corpus, Languages
from thinwire.recipes.translate.dictionary import SPECIALS, Dictionary
from thinwire.recipes.translate.model import Translator

RECIPE = "translate"
LAST, BEST = "checkpoint_last.pt", "checkpoint_best.pt"


def details_of(shape: Shape, corpus: Corpus, dropout: float) -> dict[str, Any]:
    return {
        "shape": {name: value for name, value in dataclasses.asdict(shape).items() if value},
        "dropout": dropout,
        "languages": corpus.languages,
        "words": [each.words for each in corpus.dictionaries],
    }


def read(place: Path) -> SavedModel:
    """A folder stands for its best model."""
    path = place / BEST if place.is_dir() else place
    if not path.is_file():
        raise UsageError(f"there is no model at {path}; `thinwire translate train` makes one")
    return from_fairseq.read(path) if is_torch_file(path) else load_model(path, RECIPE)


def languages_for(saved: SavedModel, folder: Path, choices: list[Languages]) -> list[Languages]:
    """Those that the model names, or else those whose dictionaries fit it."""

    def fits(pair: Languages) -> bool:
        try:
            require_dictionaries(saved, [Dictionary.read(folder / f"dict.{n}.txt") for n in pair])
        except ThinwireError:
            return False
        return True

    with saved.reading_details() as details:
        named = tuple(dict(details).get("languages", ()))
        return [pair for pair in choices if pair == named] or [*filter(fits, choices)]


def build(saved: SavedModel, corpus: Corpus) -> tuple[Translator, Shape]:
    """It must have been trained with these dictionaries."""
    with saved.reading_details() as details, torch.device("meta"):
        sizes = details["shape"]
        layers = {side: tuple(map(tuple, sizes[side])) for side in ("encoder", "decoder")}
        unattending = {"without_attention": tuple(sizes.get("without_attention", ()))}
        (shape := Shape(**sizes | layers | unattending)).check()
        require_dictionaries(saved, corpus.dictionaries)
        source, target = map(len, corpus.dictionaries)
        model = Translator(shape, (source, target))
    saved.load_into(model)
    return model.float().eval(), shape


def dropout_of(saved: SavedModel) -> float:
    with saved.reading_details() as details:
        if (rate := details.get("dropout")) is None:
            raise UsageError(
                f"{saved.path} does not say what its dropout was, which --retain-dropout needs; "
                "train it for one more update, with --dropout"
            )
        if not 0 <= rate < 1:
            raise ValueError(f"a dropout of {rate}")
        return rate


def require_dictionaries(saved: SavedModel, dictionaries: list[Dictionary]) -> None:
    for number, side in enumerate(("encoder", "decoder")):
        dictionary = dictionaries[number]
        if "words" in saved.details:
            dictionary.require_same(saved.details["words"][number], saved.path)
        elif (size := len(saved.weights[f"{side}.embedding.words"])) != len(dictionary):
            raise ThinwireError(
                f"{dictionary.path} ends at line {len(dictionary.entries):,}, but {saved.path} was "
                f"trained with one of {size - len(SPECIALS):,} lines. Preprocess with its "
                "dictionaries: --srcdict and --tgtdict"
            )
