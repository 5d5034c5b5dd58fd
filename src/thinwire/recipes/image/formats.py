"""Recognise a data set by what its folder holds."""

from pathlib import Path

from thinwire import UsageError
from thinwire.recipes.files import visible_entries
from thinwire.recipes.image.cifar import read_cifar
from thinwire.recipes.image.folders import read_folders
from thinwire.recipes.image.idx import read_idx
from thinwire.recipes.image.splits import Images
from thinwire.recipes.memory import must_fit_in_memory

_DEPTH = 2
"""Archives unpack into a folder of their own, and torchvision adds another."""


def load_images(root: Path) -> Images:
    if not root.is_dir():
        advice = "; unpack it, or give the folder that it is in" if root.exists() else ""
        raise UsageError(f"{root} is not a folder{advice}")
    level = [root]
    for _ in range(_DEPTH + 1):
        with must_fit_in_memory(f"the data in {root}"):
            found = {folder: images for folder in level if (images := _read(folder))}
        if len(found) > 1:
            raise UsageError(
                f"{root} holds several data sets; give one: {', '.join(map(str, found))}"
            )
        if found:
            return found.popitem()[1]
        level = [entry for folder in level for entry in visible_entries(folder) if entry.is_dir()]
    raise UsageError(
        f"found no images in {root}. It should hold train/CLASS/FILE and test/CLASS/FILE (or "
        "val/), or CIFAR's batches, or IDX files; unpack any archive first"
    )


def _read(folder: Path) -> Images | None:
    files = [entry for entry in visible_entries(folder) if entry.is_file()]
    # A folder of thousands of files is a class, and not worth opening them all.
    packed = (read_idx(files) or read_cifar(files)) if len(files) < 100 else None
    return packed or read_folders(folder)
