"""Image files, sorted as SPLIT/CLASS/FILE."""

import warnings
from pathlib import Path

import numpy as np

from thinwire import ThinwireError, UsageError
from thinwire.recipes.extras import from_extra
from thinwire.recipes.files import visible_entries, visible_files
from thinwire.recipes.image.splits import MAX_PIXELS, Images, Pixels, Split
from thinwire.recipes.reading import LFS_POINTER

_TRAINING = ("train", "training")
_TESTING = ("test", "testing", "val", "valid", "validation")
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"),
    # These cannot be read, but are samples all the same, and must not be passed over unasked.
    *(".heic", ".heif", ".avif", ".jxl", ".jp2", ".dcm", ".exr", ".dng", ".cr2", ".nef", ".arw"),
    ".pfm",
}
_SAMPLED = 8
"""Images from which a data set's brightness is judged."""


def read_folders(root: Path) -> Images | None:
    """The first held-out split that has classes is used: ImageNet's `test` has none."""
    folders = {entry.name.lower(): entry for entry in visible_entries(root) if entry.is_dir()}
    labelled = {name: found for name, path in folders.items() if (found := _classes(path))}
    train = next((labelled[name] for name in _TRAINING if name in labelled), None)
    test = next((labelled[name] for name in _TESTING if name in labelled), None)
    if not (classes := train or test):
        return None
    from_extra("image", "PIL")
    names = [folder.name for folder in classes]
    if unknown := [folder for folder in test or () if folder.name not in names]:
        raise ThinwireError(f"{unknown[0]} is a class that {classes[0].parent} does not have")
    skipped: list[Path] = []
    splits = [_split(folders, names, skipped) if folders else None for folders in (train, test)]
    files = [file for split in splits if split for file in split.images]
    return Images(splits[0], splits[1], names, _remarks(files, skipped))


class ImageFiles:
    """Images as they are decoded, with their classes' numbers."""

    def __init__(self, files: list[Path], labels: list[int]) -> None:
        self.files, self._labels = files, labels

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Pixels, int]:
        return decode(self.files[index]), self._labels[index]


def every_image(root: Path) -> tuple[ImageFiles, list[str]]:
    """In any layout. A class is the first folder below the split, or below `root` if none is."""
    from_extra("image", "PIL")
    files: list[Path] = []
    skipped: list[Path] = []
    for file in visible_files(root):
        (files if _is_image(file) else skipped).append(file)
    if not files:
        raise UsageError(f"found no images in {root}; unpack any archive first")
    classes = []
    for file in files:
        folders = file.relative_to(root).parts[:-1]
        splits = [at for at, name in enumerate(folders) if name.lower() in _TRAINING + _TESTING]
        classes.append(next(iter(folders[splits[0] + 1 if splits else 0 :]), ""))
    numbers = {name: number for number, name in enumerate(sorted(set(classes) - {""}))}
    return ImageFiles(files, [numbers.get(name, 0) for name in classes]), _remarks(files, skipped)


def _remarks(files: list[Path], skipped: list[Path]) -> list[str]:
    remarks = [
        f"skipped {len(skipped)} file(s) that are not images, such as {f}" for f in skipped[:1]
    ]
    sampled = files[:: len(files) // _SAMPLED + 1]
    if all(faults := [_why_dark(file) for file in sampled]):
        remarks.append(f"images such as {files[0]} {faults[0]}")
    return remarks


def _why_dark(path: Path) -> str | None:
    """What to say of an image of over 8 bits that leaves most of its type's range unused."""
    from PIL import Image

    from thinwire.recipes.image.depth import sample_type, why_dark

    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as file:
            kind, bits = sample_type(file)
        return why_dark(decode(path), kind, bits) if bits > 8 else None
    except Exception:  # A bad file is reported when it is read.
        return None


def _what_it_is(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(64).lstrip().lower()
    if start.startswith(LFS_POINTER):
        return "it is a Git LFS pointer; run `git lfs pull`"
    if start.startswith((b"<!doctype", b"<html")):
        return "it is a web page"
    return f"it is damaged, or is none of {', '.join(_FORMATS)}" if start else "it is empty"


def _classes(split: Path) -> list[Path]:
    wanted = split.name.lower() in _TRAINING + _TESTING
    return [entry for entry in visible_entries(split) if entry.is_dir()] if wanted else []


def _split(folders: list[Path], names: list[str], skipped: list[Path]) -> Split:
    files, labels = [], []
    for folder in folders:
        found: list[Path] = []
        for file in visible_files(folder):
            (found if _is_image(file) else skipped).append(file)
        if not found:
            raise ThinwireError(f"the class folder {folder} holds no images")
        files += found
        labels += [names.index(folder.name)] * len(found)
    return Split(files, np.array(labels, np.int64))


def _is_image(path: Path) -> bool:
    """A usual suffix is trusted, which spares opening a million files."""
    from PIL import Image

    if path.suffix.lower() in _SUFFIXES:
        return True
    try:
        with warnings.catch_warnings(action="ignore"):
            Image.open(path, formats=_FORMATS).close()
    except OSError:
        return False
    except Image.DecompressionBombError:
        pass
    return True


def decode(path: Path) -> Pixels:
    """Upright RGB, with anything transparent laid on white."""
    from PIL import Image

    from thinwire.recipes.image.depth import in_8_bits, is_stack, unreadable_samples

    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as file:
            if file.width * file.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if file.format == "TIFF" and is_stack(path):
                raise ValueError(
                    "it is a stack of several pages; save each page, or one projection of them, "
                    "as a file of its own"
                )
            image = in_8_bits(file)
            if image.has_transparency_data:
                white = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(white, image.convert("RGBA"))
            return np.asarray(image.convert("RGB"))
    except Exception as error:  # Each of Pillow's decoders fails in its own way.
        reason = str(error) or type(error).__name__
        if isinstance(error, Image.DecompressionBombError):
            reason = f"it is over the limit of {MAX_PIXELS:,} pixels; scale it down"
        elif isinstance(error, MemoryError):
            reason = "it does not fit in the memory that is available"
        elif isinstance(error, Image.UnidentifiedImageError):
            reason = unreadable_samples(path) or _what_it_is(path)
        elif path.is_symlink() and not path.exists():
            reason = "it is a link that leads nowhere"
        raise ThinwireError(f"cannot read the image {path}: {reason}") from None
