"""Score a classifier on held-out images."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from tyro.conf import Positional, arg

import thinwire
from thinwire.console import say
from thinwire.recipes.image.formats import load_images
from thinwire.recipes.image.models import BUILT_IN, build_model
from thinwire.recipes.image.splits import Images, Split
from thinwire.recipes.image.transforms import Samples, View
from thinwire.recipes.loading import loader_of
from thinwire.recipes.model_files import load_model
from thinwire.recipes.options import require_positive


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """Print a trained classifier's loss and accuracy on a data set's held-out split."""

    data: Positional[Path]
    """A folder of CIFAR batches, of IDX files, or with test/CLASS/FILE."""
    run_dir: Path = Path("runs/image")
    """A run folder, or its model file."""
    model: Annotated[str | None, arg(metavar="MODULE:FACTORY")] = None
    """The factory that training used, if any. A model file is never trusted to name code."""
    batch_size: int = 128
    """Images at a time."""
    workers: int = 0
    """Processes that load images."""
    max_bad: int = 0
    """Unreadable images to leave out."""
    json: bool = False
    """Print one JSON object."""


def evaluate(options: Evaluation) -> dict[str, float]:
    require_positive(options, "batch_size")
    require_positive(options, "workers", "max_bad", or_zero=True)
    saved = load_model(options.run_dir, "image")
    with saved.reading_details() as details:
        name, classes = str(details["model"]), list(details["classes"])
        view = View(**details["view"])
    if name not in BUILT_IN and not options.model:
        raise thinwire.UsageError(
            f"{saved.path} was trained with a model from outside thinwire. If you trust that "
            f"code, add --model {name}"
        )
    model = build_model(options.model or name, len(classes), view)
    saved.load_into(model)
    images = load_images(options.data)
    for remark in images.remarks:
        say(remark, "warning")
    split = _labelled_as_in_training(images, classes, options.data)
    job = thinwire.init()
    samples = Samples(split, view)
    batches = loader_of(samples, options.batch_size, job, options.workers, max_bad=options.max_bad)
    return score(model.to(job.device).eval(), batches, view, job.device)


@torch.no_grad()
def score(
    model: nn.Module, batches: Iterable[list[Tensor]], view: View, device: torch.device
) -> dict[str, float]:
    """Mean loss, and accuracy in percent, over all ranks' shares."""
    totals = torch.zeros(4, dtype=torch.float64, device=device)
    for images, labels in batches:
        logits, labels = model(view.normalise(images.to(device))), labels.to(device)
        hits = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
        totals[0] += cross_entropy(logits, labels, reduction="sum")
        totals[1] += 100 * hits[:, 0].sum()
        totals[2] += 100 * hits.sum()
        totals[3] += len(labels)
    dist.all_reduce(totals)
    if not totals[3]:
        raise thinwire.ThinwireError("none of the held-out images can be read")
    names = ("loss/test", "acc/test_top1", "acc/test_top5")
    return dict(zip(names, (totals[:3] / totals[3]).tolist(), strict=True))


def held_out(images: Images, place: Path) -> Split:
    if images.test is None:
        raise thinwire.UsageError(f"{place} has training images, but no test or val split")
    return images.test


def _labelled_as_in_training(images: Images, classes: list[str], place: Path) -> Split:
    split = held_out(images, place)
    if unknown := [
        images.classes[n] for n in np.unique(split.labels) if images.classes[n] not in classes
    ]:
        raise thinwire.UsageError(
            f"{place} has the class {unknown[0]!r}, which the model was not trained on"
        )
    numbers = np.array([classes.index(name) if name in classes else -1 for name in images.classes])
    return dataclasses.replace(split, labels=numbers[split.labels])
