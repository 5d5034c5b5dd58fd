"""Feature files, mapped into memory: a row for each half second, in one or two streams."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from thinwire import ThinwireError
from thinwire.recipes.documents import read_record, write_record
from thinwire.recipes.files import writing_in
from thinwire.recipes.reading import require_fetched

ENDINGS = ("_resnet.npy", "_bn.npy")
"""Of appearance and of motion, whatever network made them."""
SECONDS_PER_ROW = 0.5
FORMAT = 1
RECORD = "extraction.json"


@dataclass(frozen=True, kw_only=True)
class Extraction:
    """How `extract` made a folder's features, so that `describe` can do the same."""

    backbone: str
    image_size: int
    motion: bool

    def __str__(self) -> str:
        motion = " --motion" * self.motion
        return f"--backbone {self.backbone} --image-size {self.image_size}{motion}"

    def write(self, root: Path) -> None:
        with writing_in(root):
            write_record(root / RECORD, FORMAT, self)

    @classmethod
    def of(cls, root: Path) -> "Extraction | None":
        return read_record(
            root / RECORD, FORMAT, cls, "was not written by `thinwire caption extract`"
        )


class VideoFeatures(Protocol):
    @property
    def rows(self) -> int: ...

    @property
    def seconds_per_row(self) -> float: ...

    @property
    def duration(self) -> float: ...

    def window(self, start: int, length: int) -> Tensor: ...


def window_of(streams: list[NDArray[Any]], start: int, length: int) -> Tensor:
    """The streams side by side, with zeros past their end."""
    window = np.zeros((length, sum(stream.shape[1] for stream in streams)), np.float32)
    parts = [stream[start : start + length] for stream in streams]
    with np.errstate(over="ignore"):
        np.concatenate(parts, axis=1, out=window[: len(parts[0])], casting="unsafe")
    return torch.from_numpy(window)


def files_of(root: Path, subsets: Sequence[str], video: str) -> list[Path]:
    """Where both streams are, or should be."""
    if "/" in video or "\0" in video:
        raise ThinwireError("its ID cannot be part of a file's name")
    folders = [*(root / subset for subset in subsets), root]
    stems = [folder / name for folder in folders for name in (video, f"v_{video}")]
    candidates = [[Path(f"{stem}{ending}") for ending in ENDINGS] for stem in stems]
    return next((pair for pair in candidates if any(map(Path.exists, pair))), candidates[0])


def open_streams(files: list[Path]) -> list[NDArray[Any]]:
    streams = [_mapped(file) for file in files]
    if len(streams[0]) != len(streams[-1]):
        raise ThinwireError(
            f"its streams differ in length: {files[0]} has {len(streams[0]):,} rows, and "
            f"{files[-1]} has {len(streams[-1]):,}"
        )
    return streams


def _mapped(path: Path) -> NDArray[Any]:
    if not path.is_file():
        raise ThinwireError(f"there is no file {path}")
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise ThinwireError(f"{path} cannot be read: {error.strerror}") from None
    except Exception as error:  # NumPy parses the header as Python, which fails in many ways.
        with path.open("rb") as file:
            require_fetched(path, file.read(64))
        raise ThinwireError(f"{path} is cut short, or is not a .npy of numbers ({error})") from None
    # A pooling layer leaves sides of length 1.
    has_rows = array.ndim > 1 and 0 < array.size == len(array) * max(array.shape[1:])
    if not has_rows or array.dtype.kind not in "fiu":
        raise ThinwireError(
            f"{path} should hold a row of numbers for each moment, but has {array.dtype} of shape "
            f"{array.shape}"
        )
    return array.reshape(len(array), -1)
