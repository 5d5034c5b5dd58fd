"""The names under which a function's results are stored."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch

from thinwire.data.cache.entry import FORMAT
from thinwire.data.cache.keys import Keys
from thinwire.data.cache.reach import Reach, as_paths


def version_of(function: Any, reach: Reach) -> str:
    context = (FORMAT, sys.version_info[:2], str(torch.get_default_dtype()))
    return Keys(reach).digest((repr(context), function), "function")


def keys_of(items: Sequence[Any], reach: Reach, name: str = "items") -> list[str]:
    """`reach` learns of the code in them, but their texts stay each item's own."""
    own = Reach(words=reach.words, packages=reach.packages, opaque=reach.opaque)
    own.functions = reach.functions
    of_class = functools.cache(lambda class_: Keys(reach).digest(class_, class_.__name__))
    keys = []
    for item in items:
        keys.append(Keys(own, of_class).digest(item, name))
        own.texts.clear()
        own.memory.clear()
    return keys


def names_in(value: Any) -> set[str]:
    """The texts in an item or in the settings that could be paths."""
    Keys(reach := Reach(), lambda _: "").digest(value, "items")
    return {name for texts, _ in reach.texts for name in as_paths(texts)} | reach.open_files
