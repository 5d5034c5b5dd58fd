"""The recipes that can be compared. Reading this table does not import torch."""

import importlib
from typing import Any, NamedTuple


class RecipeInfo(NamedTuple):
    options: str
    """The class of the recipe's flags, as module:Class under `thinwire.recipes`."""
    inputs: str
    """The flag that holds its data's path, or several."""
    metric: str = "validation/loss"
    score_name: str = "validation loss"
    maximize: bool = False

    def load_options(self) -> Any:
        module, _, name = self.options.partition(":")
        return getattr(importlib.import_module(f"thinwire.recipes.{module}"), name)


RECIPES = {
    "text": RecipeInfo("text.train:TextTraining", "files"),
    "image": RecipeInfo(
        "image.train:ImageTraining", "data", "acc/test_top1", "top-1 accuracy", True
    ),
    "translate": RecipeInfo("translate.options:TranslationTraining", "data"),
    "caption": RecipeInfo("caption.options:CaptionTraining", "inputs"),
}
