"""CIFAR-10 and CIFAR-100, in their Python and binary formats."""

import pickle
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from thinwire import ThinwireError
from thinwire.recipes.image.splits import MAX_BYTES, Images, Split, numbered_classes
from thinwire.recipes.reading import require_fetched

_PIXELS = 3 * 32 * 32
_PUBLISHED_SIZES = (50_000, 10_000)
_BATCH = re.compile(r"(data_batch_\d+|train|test_batch|test)(\.bin)?", re.IGNORECASE)
_PICKLE = re.compile(rb"\x80[\x02-\x05](\x95.{8})?}|\(dp\d", re.DOTALL)


def read_cifar(files: Sequence[Path]) -> Images | None:
    """Names say which split a batch belongs to, and its content says which format it is in."""
    batches = {file.stem.lower(): file for file in files if _BATCH.fullmatch(file.name)}
    if not batches:
        return None
    numbers = {int(name.rpartition("_")[2]) for name in batches if name.startswith("data")}
    train = _join([file for name, file in batches.items() if not name.startswith("test")])
    test = _join([file for name, file in batches.items() if name.startswith("test")])
    absent = sorted(set(range(1, 6)) - numbers) if numbers else []
    remarks = [f"training without data_batch_{number}, which is missing" for number in absent]
    is_cifar = (len(train or ()), len(test or ())) == _PUBLISHED_SIZES
    return Images(train, test, numbered_classes(train, test), remarks, is_cifar)


def _join(files: list[Path]) -> Split | None:
    if not files:
        return None
    rows, labels = zip(*map(_read_batch, files), strict=True)
    images = np.concatenate(rows).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return Split(images, np.concatenate(labels).astype(np.int64))


def _read_batch(path: Path) -> tuple[Any, Any]:
    if (size := path.stat().st_size) > MAX_BYTES:
        raise ThinwireError(f"{path} has {size:,} bytes, and the limit is {MAX_BYTES:,}")
    with path.open("rb") as file:
        start = file.read(64)
    require_fetched(path, start)
    return _read_pickle(path) if _PICKLE.match(start) else _read_records(path)


def _read_records(path: Path) -> tuple[Any, Any]:
    data = np.fromfile(path, np.uint8)
    for limits in ([10], [20, 100]):  # CIFAR-100 has a coarse label, then the fine one.
        width = len(limits) + _PIXELS
        if data.size and data.size % width == 0:
            records = data.reshape(-1, width)
            if (records[:, : len(limits)] < limits).all():
                return records[:, len(limits) :], records[:, len(limits) - 1]
    raise ThinwireError(
        f"{path} is not a whole CIFAR batch: its {data.size:,} bytes are neither a pickle nor "
        "records of a label and 3,072 pixels; fetch it again"
    )


def _read_pickle(path: Path) -> tuple[Any, Any]:
    try:
        with path.open("rb") as file:
            loaded = _Unpickler(file, encoding="latin1").load()
        batch = {k.decode() if isinstance(k, bytes) else k: value for k, value in loaded.items()}
        rows = batch["data"].array.reshape(-1, _PIXELS)
        labels = batch["fine_labels" if "fine_labels" in batch else "labels"]
        labels = np.asarray(getattr(labels, "array", labels))
    except MemoryError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise ThinwireError(f"{path} is not a CIFAR batch ({error!r:.200})") from None
    if rows.dtype != np.uint8 or labels.shape != (len(rows),) or not len(rows):
        raise ThinwireError(f"{path} does not hold one label for each image of 3,072 bytes")
    if labels.dtype.kind not in "iu" or not 0 <= labels.min() <= labels.max() < 2**16:
        raise ThinwireError(f"{path} has labels that are not whole numbers from 0 to 65,535")
    return rows, labels


class _Type:
    """Stands in for `numpy.dtype`, and knows integers alone."""

    def __init__(self, code: str, *_: object) -> None:
        if not re.fullmatch("[iu][1248]", code):
            raise pickle.UnpicklingError(f"it holds an array of type {code!r}")
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = (">" if state[1] == ">" else "<") + self.code


class _Array:
    """Stands in for `numpy.ndarray`, whose own unpickling trusts its input with memory."""

    def __init__(self, *_: object) -> None:
        self.array: Any = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, kind, by_column, data = state
        self.array = _array_from_buffer(data, kind, shape, "F" if by_column else "C").array


def _array_from_buffer(data: Any, kind: _Type, shape: Any, order: Any) -> _Array:
    holder = _Array()
    raw = data.encode("latin1") if isinstance(data, str) else data
    holder.array = np.frombuffer(raw, kind.code).reshape(shape, order=order)
    return holder


class _Unpickler(pickle.Unpickler):
    """Builds containers and integer arrays. It imports nothing that the file names."""

    def find_class(self, module: str, name: str) -> Any:
        stand_ins = {
            "numpy.dtype": _Type,
            "numpy.ndarray": _Array,
            "numpy._reconstruct": _Array,
            "numpy._frombuffer": _array_from_buffer,
            "_codecs.encode": lambda text, _: text.encode("latin1"),
        }
        if (key := f"{module.partition('.')[0]}.{name}") not in stand_ins:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which is refused")
        return stand_ins[key]
