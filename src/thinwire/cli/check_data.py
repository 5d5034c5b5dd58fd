"""`thinwire check-data`."""

import contextlib
import dataclasses
import json
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from tyro.conf import Positional, arg

from thinwire.basics.cores import usable_cores
from thinwire.basics.factories import import_named
from thinwire.cli.parsing import parse
from thinwire.errors import ThinwireError, UsageError
from thinwire.launch.config.options import MAX_RANKS_PER_MACHINE
from thinwire.recipes.options import require_positive
from thinwire.terminal import plain, say

if TYPE_CHECKING:
    from thinwire.data.bad_samples.inspection import Inspection

_Whole = Annotated[int | None, arg(metavar="INT")]

_TITLES = {
    "unreadable": "cannot be read",
    "odd-shape": "odd shape",
    "not-finite": "NaN or infinite",
    "bad-label": "label out of range",
}
_MOST_SHOWN = 50


@dataclass(frozen=True, kw_only=True)
class CheckData:
    """Load every sample, and list unreadable ones, odd shapes, NaNs and labels out of range."""

    data: Annotated[Positional[str], arg(metavar="FOLDER|MODULE:FACTORY")]
    """A folder of images, or a function or class that gives a dataset when called."""
    classes: _Whole = None
    """The model's number of classes. Labels must be from 0 to one less."""
    ignore_label: int = -100
    """A label that the loss ignores, such as 255 in segmentation."""
    workers: _Whole = None
    """Processes to load in: by default one a core. With 0, a crash ends the scan."""
    timeout: float = 60
    """Seconds after which a sample counts as stuck, or 0 for no limit."""
    limit: _Whole = None
    """Stop after so many samples, as for an endless dataset."""
    json: bool = False
    """Print JSON, with every problem."""


def main(arguments: list[str]) -> int:
    options = parse(CheckData, "check-data", arguments)
    require_positive(options, "classes", "limit")
    require_positive(options, "workers", "timeout", or_zero=True)
    if (options.workers or 0) > MAX_RANKS_PER_MACHINE:
        raise UsageError(f"--workers must be at most {MAX_RANKS_PER_MACHINE}")
    with contextlib.redirect_stdout(sys.stderr):  # What a dataset prints is no part of the report.
        result = _inspect(_open(options.data), options)
    if not result.samples:
        raise ThinwireError(f"{options.data} has no samples")
    text = json.dumps(dataclasses.asdict(result), indent=2)
    print(text if options.json else "\n".join(_one_line(line) for line in _report(result, options)))
    return 1 if result.problems else 0


def _open(name: str) -> Any:
    if Path(name).is_dir():
        from thinwire.recipes.image.folders import every_image

        images, remarks = every_image(Path(name))
        for remark in remarks:
            say(remark, "warning")
        return images
    if not re.fullmatch(r"[\w./]+:[\w.]+", name):
        problem = "is not a folder" if Path(name).exists() else "does not exist"
        raise UsageError(f"{name} {problem}; give a folder of images, or package.module:factory")
    from torch.utils.data import DataLoader, Dataset, IterableDataset

    try:
        found = import_named(name.replace(".py:", ":").removeprefix("./").replace("/", "."))
        dataset = found() if callable(found) and not isinstance(found, Dataset) else found
    except Exception as error:  # The user's code may raise anything.
        raise UsageError(f"{name}: {type(error).__name__}: {error}") from error
    dataset = dataset.dataset if isinstance(dataset, DataLoader) else dataset
    is_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    holds_several = isinstance(dataset, tuple) and any(isinstance(e, Dataset) for e in dataset)
    if (
        isinstance(dataset, dict | str)
        or holds_several
        or not (is_indexed or isinstance(dataset, IterableDataset))
    ):
        raise UsageError(f"{name} gives a {type(dataset).__name__}, and not one dataset")
    return dataset


def _inspect(dataset: Any, options: CheckData) -> "Inspection":
    from thinwire.basics.progress_bar import progress_bar
    from thinwire.data.bad_samples.inspection import inspect
    from thinwire.data.bad_samples.scanning import Scanned, Scanning, scan

    work = Scanning(dataset, options.classes, options.ignore_label)
    workers = usable_cores() if options.workers is None else options.workers
    sizes = [options.limit]
    with contextlib.suppress(TypeError, NotImplementedError):
        sizes.append(len(dataset))

    def notes() -> Iterator[Scanned]:
        with progress_bar("checking", min(filter(None, sizes), default=None)) as advance:
            for chunk in scan(work, workers, options.timeout, options.limit):
                advance(len(chunk))
                yield from chunk

    return inspect(dataset, notes())


def _report(result: "Inspection", options: CheckData) -> Iterator[str]:
    for kind, title in _TITLES.items():
        if problems := [problem for problem in result.problems if problem.kind == kind]:
            yield f"{title}: {len(problems):,}"
            for each in problems[:_MOST_SHOWN]:
                file = f" ({each.file})" if each.file and each.file not in each.detail else ""
                yield f"  sample {each.index}{file}: {each.detail}"
            if len(problems) > _MOST_SHOWN:
                yield f"  and {len(problems) - _MOST_SHOWN:,} more, which --json lists"
            yield ""
    bad = len({problem.index for problem in result.problems})
    yield f"checked {result.samples:,} samples: " + (f"{bad:,} bad" if bad else "no problems")
    yield from (f"  {name} is {form}" for name, form in list(result.fields.items())[:_MOST_SHOWN])
    if not options.classes:
        yield "labels were not checked; --classes N does that"


def _one_line(text: str) -> str:
    return plain(text).replace("\n", "\\n")
