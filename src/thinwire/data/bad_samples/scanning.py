"""Load every sample of a dataset once, and note what is wrong with it."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from thinwire.basics.randomness import derive_seed, seed_all
from thinwire.data import torch_internals
from thinwire.data.bad_samples import faults
from thinwire.data.bad_samples.structure import form_of, leaves
from thinwire.data.workers.pool import in_order, start_pool
from thinwire.data.workers.task import POSITION, Progress

Forms = tuple[tuple[str, str, tuple[int, ...] | None], ...]
"""The name, type and shape of each field."""

_CHUNK = 64
_LABEL_KEYS = ("label", "labels", "target", "targets", "class", "class_id", "y", "mask")


class Scanned(NamedTuple):
    number: int
    forms: Forms | None
    """None if it could not be loaded."""
    problems: list[tuple[str, str]]
    """The kind of each, and what was seen."""
    file: str | None = None


@dataclass
class Scanning:
    dataset: Any
    classes: int | None
    ignored_label: int
    _stream: Iterator[Any] | None = field(default=None)

    @property
    def parts(self) -> Mapping[str, Any]:
        return {"dataset": self.dataset}

    def begin(self, worker: int, workers: int) -> None:
        torch_internals.become_worker(worker, workers, derive_seed(worker), self.dataset)

    def __call__(self, indices: range, progress: Progress) -> list[Scanned]:
        is_stream, notes = isinstance(self.dataset, IterableDataset), []
        if is_stream and progress.deadly:
            at, death = min(progress.deadly.items())
            return [_unreadable(at, faults.died(None, at, death))]
        for index in indices:
            if index in progress.deadly:
                death = progress.deadly[index]
                notes.append(_unreadable(index, faults.died(self.dataset, index, death)))
                continue
            progress.cells[POSITION] = index
            seed_all(derive_seed(index))
            try:
                if is_stream:
                    self._stream = self._stream or itertools.islice(self.dataset, index, None)
                    if not (found := list(itertools.islice(self._stream, 1))):
                        break
                sample = found[0] if is_stream else self.dataset[index]
                notes.append(self._examine(index, sample))
            except Exception as error:
                notes.append(_unreadable(index, faults.raised(self.dataset, index, error)))
                if is_stream:
                    break
        return notes

    def _examine(self, index: int, sample: Any) -> Scanned:
        fields, problems = dict(leaves(sample)), []
        for name, value in fields.items():
            numbers = _as_tensor(value)
            if numbers is None:
                continue
            is_whole = not (numbers.is_floating_point() or numbers.is_complex())
            if not is_whole and (count := int(numbers.isfinite().logical_not().sum())):
                seen = f"{name} has {count:,} of {numbers.numel():,} values NaN or infinite"
                problems.append(("not-finite", seen))
            if self.classes and _is_a_label(name, sample) and (is_whole or not numbers.dim()):
                labels = numbers.long() if is_whole else numbers
                wrong = labels[(labels < 0) | (labels >= self.classes)]
                if len(wrong := wrong[wrong != self.ignored_label]):
                    seen = (
                        f"{name} has the label {wrong[0].item()}, outside 0 to {self.classes - 1}"
                    )
                    problems.append(("bad-label", seen))
        forms = tuple((name, *form_of(value)) for name, value in fields.items())
        return Scanned(index, forms, problems)


def scan(
    work: Scanning, workers: int, timeout: float, limit: int | None
) -> Iterator[list[Scanned]]:
    """An iterable dataset has one reader, and ends at its first error."""
    is_stream = isinstance(work.dataset, IterableDataset)
    end = min(limit or 2**62, 2**62 if is_stream else len(work.dataset))
    workers = min(workers, 1 if is_stream else end)
    size = _CHUNK if is_stream else max(min(_CHUNK, end // (4 * workers or 1)), 1)
    chunks = (range(start, min(start + size, end)) for start in range(0, end, size))
    with closing(start_pool(work, workers, timeout)) as pool:
        for chunk, notes in in_order(pool, chunks, lambda chunk: chunk, 4 * workers):
            yield notes
            if is_stream and (len(notes) < len(chunk) or notes[-1].forms is None):
                return


def _unreadable(index: int, fault: faults.Fault) -> Scanned:
    return Scanned(index, None, [("unreadable", fault.error)], fault.file)


def _is_a_label(name: str, sample: Any) -> bool:
    """The second of a tuple, or a key or attribute with a usual name."""
    last = name.replace("'", "").rstrip("]").replace("[", ".").rpartition(".")[2]
    return last.lower() in _LABEL_KEYS or (isinstance(sample, tuple | list) and name == "sample[1]")


def _as_tensor(value: Any) -> Tensor | None:
    if isinstance(value, Tensor):
        is_sparse = value.layout != torch.strided
        return value.detach().to_sparse().coalesce().values() if is_sparse else value.detach()
    if hasattr(value, "getbands") and value.mode not in ("L", "P", "I", "F"):
        return None  # Only those can be a mask, or hold a NaN.
    if isinstance(value, str | bytes):
        return None
    try:
        return torch.from_numpy(np.array(value))
    except (TypeError, ValueError, RuntimeError):
        return None
