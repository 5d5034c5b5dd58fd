"""The recipes that can be compared. Reading this table does not import torch."""

import importlib
from typing import Any, NamedTuple


class RecipeInfo(NamedTuple):
    options: str
    """The class of the recipe's flags, as module:Class."""
    inputs: str
    """The flag that holds its data's path, or several."""
    metric: str
    score_name: str
    maximize: bool = False

    def load_options(self) -> Any:
        module, _, name = self.options.partition(":")
        return getattr(importlib.import_module(module), name)


RECIPES = {
    "text": RecipeInfo(
        "thinwire.recipes.text.train:TextTraining", "files", "validation/loss", "validation loss"
    ),
    "image": RecipeInfo(
        "thinwire.recipes.image.train:ImageTraining",
        "data",
        "acc/test_top1",
        "top-1 accuracy",
        True,
    ),
    "translate": RecipeInfo(
        "thinwire.recipes.translate.options:TranslationTraining",
        "data",
        "validation/loss",
        "validation loss",
    ),
    "caption": RecipeInfo(
        "thinwire.recipes.caption.options:CaptionTraining",
        "inputs",
        "validation/loss",
        "validation loss",
    ),
}
