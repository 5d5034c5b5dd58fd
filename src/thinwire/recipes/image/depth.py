"""Bring samples of any type to 8 bits, or say why that would misread them.

Pillow clips floats and wide integers. No image is stretched to its own range, since that would
change its brightness against the others'.
"""

import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, ImageOps, TiffImagePlugin
from PIL.TiffImagePlugin import (
    BITSPERSAMPLE,
    COMPRESSION,
    IMAGELENGTH,
    IMAGEWIDTH,
    PHOTOMETRIC_INTERPRETATION,
    PLANAR_CONFIGURATION,
    SAMPLEFORMAT,
    SAMPLESPERPIXEL,
)

_KINDS = {1: "integers", 2: "signed integers", 3: "floats"}
_UNSIGNED, _SIGNED, _FLOAT = _KINDS
_WHITE_IS_ZERO, _RAW, _IN_PLANES = 0, 1, 2
_SUBFILE_TYPE, _MASK = 254, 4
_OVERSHOOT = 1 / 510
"""Floats this far outside 0 to 1 still round to black or white."""
_SWAPPED_TWICE = ("F;32BF", "I;16BS", "I;32BS")
"""Pillow unpacks these as big-endian after libtiff has put them in the machine's order."""
_FIX = "scale all images alike, and save them with 8 bits"


def sample_type(file: Any) -> tuple[int, int]:
    """The kind and the bits of a sample, in an open file that is not yet loaded."""
    if file.format == "TIFF":
        return _in_tags(file.tag_v2)
    if file.mode == "F":
        return _FLOAT, 32
    return _UNSIGNED, 16 if file.mode.startswith("I") or _raw_mode(file).endswith(";16B") else 8


def in_8_bits(file: Any) -> Image.Image:
    """Load it, and turn it upright."""
    (kind, bits), raw_mode = sample_type(file), _raw_mode(file)
    ImageOps.exif_transpose(file, in_place=True)
    if kind == _UNSIGNED and bits <= 8:
        return file
    tags, what = getattr(file, "tag_v2", {}), f"{bits}-bit {_KINDS[kind]}"
    is_grey, by_libtiff = len(file.getbands()) == 1, tags.get(COMPRESSION, _RAW) != _RAW
    if by_libtiff and raw_mode in _SWAPPED_TWICE:
        raise ValueError(f"it holds compressed big-endian {what}, which Pillow misreads; {_FIX}")
    is_planar = tags.get(PLANAR_CONFIGURATION) == _IN_PLANES
    if not is_grey and not by_libtiff and is_planar:
        raise ValueError(f"it holds {what} in separate planes, which Pillow misreads; {_FIX}")
    if is_grey:
        values = np.asarray(file)
        grey = _scaled(values, kind, bits, what)
        is_inverted = tags.get(PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO
        image = Image.fromarray(255 - grey if is_inverted else grey)
        if (clear := file.info.get("transparency")) is not None:
            image.putalpha(Image.fromarray(values != clear))
        is_lost = values.any() and not grey.any()
    else:
        image = file  # The low bytes of separate planes cannot be had.
        is_lost = not file.convert("RGB").getbbox() and (is_planar or _has_low_bytes(file))
    if is_lost:
        raise ValueError(f"its {what} are all so small that it would be read as black; {_FIX}")
    return image


def unreadable_samples(path: Path) -> str | None:
    """Why Pillow did not open this file, if it is a TIFF whose type of sample is to blame."""
    try:
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            tags = next(_pages(file))
            (kind, bits), channels = _in_tags(tags), int(tags.get(SAMPLESPERPIXEL, 1))
    except Exception:  # It is no TIFF, or a damaged one.
        return None
    if kind == _UNSIGNED and bits <= 8 and channels <= 4:
        return None
    what = f"{channels} channel(s) of {bits}-bit {_KINDS.get(kind, 'complex numbers')}"
    return f"it is a TIFF with {what}, which Pillow cannot decode; {_FIX} as grey or RGB"


def why_dark(pixels: np.ndarray, kind: int, bits: int) -> str | None:
    """The advice, if samples of this type have given nearly black `pixels`."""
    # Not by the brightest, since a sensor has hot pixels.
    if np.percentile(pixels.max(axis=2), 99, method="lower") >= 16:
        return None
    if kind == _UNSIGNED and bits <= 16:
        what, white = f"have {bits} bits but use {bits - 4} or fewer", 2**bits - 1
    else:
        white = 1 if kind == _FLOAT else 255
        what = f"have {bits}-bit {_KINDS[kind]} under {white / 16:.2g}"
    return (
        f"{what} in 99% of their pixels, so they are read as nearly black; scale all of them "
        f"alike, so that white is {white:,}"
    )


def is_stack(path: Path) -> bool:
    """Whether a TIFF has a further page that is neither a smaller copy nor a mask."""
    with suppress(Exception), path.open("rb") as file:  # Damage past the first page does no harm.
        areas = (
            tags[IMAGEWIDTH] * tags[IMAGELENGTH]
            for tags in _pages(file)
            if not tags.get(_SUBFILE_TYPE, 0) & _MASK
        )
        first = next(areas)
        return any(area >= first for area in areas)
    return False


def _pages(file: BinaryIO) -> Iterator[Any]:
    """The tags of each page of a TIFF, even of one that Pillow could not decode."""
    header = file.read(8)
    is_big_tiff = b"+" in header[2:4]
    tags: Any = TiffImagePlugin.ImageFileDirectory_v2(header + file.read(8 * is_big_tiff))
    seen = {0}
    while tags.next not in seen:
        seen.add(tags.next)
        file.seek(tags.next)
        tags.load(file)
        yield tags


def _scaled(values: np.ndarray, kind: int, bits: int, what: str) -> np.ndarray:
    if kind == _UNSIGNED and bits <= 16:
        return (values >> (bits - 8)).astype(np.uint8)
    if kind != _FLOAT and values.itemsize * 8 == bits:  # Pillow's type may have the other sign.
        values = values.view(f"{'i' if kind == _SIGNED else 'u'}{values.itemsize}")
    low, high = values.min(), values.max()
    white, slack = (1, _OVERSHOOT) if kind == _FLOAT else (255, 0)
    if np.isnan(low):
        raise ValueError(f"some of its {what} are NaN; replace those, {_FIX}")
    if low < -slack or high > white + slack:
        raise ValueError(
            f"its {what} run from {low:.10g} to {high:.10g}, and have no known range unless they "
            f"lie within 0 to {white}; {_FIX}"
        )
    return ((values * 255).round().clip(0, 255) if kind == _FLOAT else values).astype(np.uint8)


def _has_low_bytes(file: Any) -> bool:
    """Of colour, Pillow keeps only the high bytes. Told the other byte order, it keeps the low."""
    again: Any
    with Image.open(file.filename, formats=[file.format]) as again:
        mode = _raw_mode(again)
        is_big_endian = mode.endswith("B") or (mode.endswith("N") and sys.byteorder == "big")
        # Grey with alpha has no other order, but as 8-bit RGBA its low byte is the green.
        other, bands = ("RGBA", 2) if mode == "LA;16B" else (mode[:-1] + "BL"[is_big_endian], 3)
        for at, tile in enumerate(again.tile):
            arguments = (other, *tile[3][1:]) if isinstance(tile[3], tuple) else other
            again.tile[at] = getattr(tile, "_make", tuple)((*tile[:3], arguments))
        return bool(np.asarray(again.convert("RGB"))[..., :bands].any())


def _in_tags(tags: Any) -> tuple[int, int]:
    return int(tags.get(SAMPLEFORMAT, [_UNSIGNED])[0]), int(max(tags.get(BITSPERSAMPLE, [1])))


def _raw_mode(file: Any) -> str:
    arguments = file.tile[0][3] if file.tile else ""
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)
