"""Read what another program saved with `torch.save`, without running anything in it."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from thinwire import ThinwireError
from thinwire.recipes.reading import require_fetched

_STARTS = (b"\x80\x02\x8a\x0a", b"PK\x03\x04")
"""Of torch's first format, and of its zip files."""


def is_torch_file(path: Path) -> bool:
    with path.open("rb") as file:
        require_fetched(path, start := file.read(64))
    return start.startswith(_STARTS)


def read_torch_file(path: Path, harmless: Sequence[Any] = ()) -> Any:
    """`harmless` are the classes that it may hold, besides tensors and plain values."""
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            torch.serialization.safe_globals([*harmless]),
        ):
            return torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # A damaged pickle fails in many ways.
        reason = "it is damaged, or is cut short"
        if needed := re.search(r"GLOBAL (\S+)", str(error)):
            reason = f"it would run {needed[1]}, and may hold only tensors"
        raise ThinwireError(f"{path} cannot be read: {reason}") from None
