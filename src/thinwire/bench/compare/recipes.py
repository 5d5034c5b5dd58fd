"""The recipes that can be compared. Reading this table does not import torch."""

import importlib
from typing import Any, NamedTuple

from thinwire.recipes.translate.flags import translated


class RecipeInfo(NamedTuple):
    options: str
    """The class of the recipe's flags, as module:Class under `thinwire.recipes`."""
    inputs: str
    """The flag that holds its data's path, or several."""
    metric: str = "validation/loss"
    score_name: str = "validation loss"
    maximize: bool = False
    imitating: str = ""
    """The program whose flags it takes."""

    def respelled(self, arguments: list[str]) -> tuple[list[str], list[str]]:
        """The arguments as its parser takes them, and notes for the user."""
        return translated("train", arguments) if self.imitating == "fairseq" else (arguments, [])

    def load_options(self) -> Any:
        module, _, name = self.options.partition(":")
        return getattr(importlib.import_module(f"thinwire.recipes.{module}"), name)


RECIPES = {
    "text": RecipeInfo("text.train:TextTraining", "files"),
    "image": RecipeInfo(
        "image.train:ImageTraining", "data", "acc/test_top1", "top-1 accuracy", True
    ),
    "translate": RecipeInfo(
        "translate.options:TranslationTraining", "folders", imitating="fairseq"
    ),
    "caption": RecipeInfo("caption.options:CaptionTraining", "inputs", imitating="the original"),
}
