"""What samples are made of."""

import dataclasses
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

_LONGEST_RECORD = 16
"""A longer list is taken for one value, such as a sentence of tokens, and not for fields."""


def leaves(value: Any, name: str = "sample") -> Iterator[tuple[str, Any]]:
    """Each field, with the expression that reaches it."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from leaves(item, f"{name}[{key!r}]")
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from leaves(getattr(value, field.name), f"{name}.{field.name}")
    elif isinstance(value, tuple | list) and _is_a_record(value, is_whole=name == "sample"):
        for at, item in enumerate(value):
            yield from leaves(item, f"{name}[{at}]")
    else:
        yield name, value


def form_of(leaf: Any) -> tuple[str, tuple[int, ...] | None]:
    """Its type, and its shape if it has one."""
    if isinstance(leaf, Tensor | np.ndarray):
        return str(leaf.dtype).removeprefix("torch."), tuple(leaf.shape)
    if isinstance(leaf, tuple | list):
        return "list", (len(leaf),)
    if hasattr(leaf, "getbands"):
        return f"{leaf.mode} image", leaf.size[::-1]
    return "None" if leaf is None else type(leaf).__name__, None


def describe_form(kind: str, shape: tuple[int, ...] | None) -> str:
    return kind if shape is None else f"{kind} {list(shape)}"


def _is_a_record(value: tuple[Any, ...] | list[Any], *, is_whole: bool) -> bool:
    if not 0 < len(value) <= _LONGEST_RECORD:
        return False
    if isinstance(value, tuple):
        return is_whole or not all(isinstance(item, numbers.Number) for item in value)
    return len({type(item) for item in value}) > 1 or (
        is_whole and isinstance(value[0], Tensor | np.ndarray)
    )
