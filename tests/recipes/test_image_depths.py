"""Images of floats and wide integers are read rightly, or refused by name."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import thinwire
from thinwire.recipes.image.folders import decode
from thinwire.recipes.image.formats import load_images

RAMP = np.array([[0, 0.2, 0.6, 1]])
GREYS = [0, 51, 153, 255]
PLANES, INVERTED, DEFLATED = {284: 2}, {262: 0}, {259: 8}


def tiff(dtype, white, more=None, channels=1, data=None):
    """Written here, since Pillow writes few of these types."""
    values = np.repeat((RAMP * white)[..., None], channels, axis=2).astype(dtype)
    order = ">" if values.dtype.byteorder == ">" else "<"
    data = data or (zlib.compress if more == DEFLATED else bytes)(values.tobytes())
    tags = {256: 4, 257: 1, 258: 8 * values.itemsize, 259: 1, 262: 1 + (channels > 1), 273: 8}
    tags |= {277: channels, 278: 1, 279: len(data), 339: " uif".index(values.dtype.kind)}
    tags = sorted((tags | (more or {})).items())
    entries = b"".join(struct.pack(f"{order}HHIH2x", tag, 3, 1, value) for tag, value in tags)
    header = (b"MM" if order == ">" else b"II") + struct.pack(f"{order}HI", 42, 8 + len(data))
    return header + data + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


def deflated_planes(white):
    """All three planes are the same strip."""
    strip = zlib.compress((RAMP * white).astype("<u2").tobytes()).ljust(32, b"\0")
    arrays = struct.pack("<6H", 8, 8, 8, 32, 32, 32)
    content = tiff("u2", 0, PLANES | DEFLATED | {273: 40, 279: 46}, 3, strip + arrays)
    for tag in (273, 279):
        content = content.replace(struct.pack("<HHI", tag, 3, 1), struct.pack("<HHI", tag, 3, 3))
    return content


def png(white, channels):
    """With 16 bits, and opaque if it has alpha."""
    values = np.repeat((RAMP * white)[..., None], channels, axis=2).astype(">u2")
    if channels % 2 == 0:
        values[..., -1] = 65535
    header = struct.pack(">IIBB3x", 4, 1, 16, {2: 4, 3: 2, 4: 6}[channels])
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(b"\0" + values.tobytes()), b"IEND"]
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (tiff("f4", 1), GREYS),
        (tiff(">f4", 1.001), GREYS),
        (tiff("f4", 1, DEFLATED), GREYS),
        (tiff("f4", 1, INVERTED), [255, 204, 102, 0]),
        (tiff("i4", 255), GREYS),
        (tiff("u4", 255), GREYS),
        (tiff("i2", 255), GREYS),
        (tiff(">u2", 65535, DEFLATED), GREYS),
        (tiff("u2", 65535, INVERTED), [255, 204, 102, 0]),
        (tiff("u2", 65535, channels=3), GREYS),
        (deflated_planes(65535), GREYS),
        (tiff("u2", 0), [0, 0, 0, 0]),
        (tiff("u2", 0, channels=3), [0, 0, 0, 0]),
        (tiff(">u2", 0, DEFLATED, channels=3), [0, 0, 0, 0]),
        *((png(0, channels), [0, 0, 0, 0]) for channels in (2, 3, 4)),
        (tiff("u2", 0, {258: 12}, data=bytes.fromhex("000333999fff")), GREYS),
        (b"P5 4 1 1000\n" + (RAMP * 1000).astype(">u2").tobytes(), GREYS),
    ],
    ids=lambda _: "",
)
def test_samples_with_a_known_range(tmp_path, content, expected):
    (tmp_path / "scan").write_bytes(content)
    assert decode(tmp_path / "scan").transpose(2, 0, 1).tolist() == [[expected]] * 3


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (tiff("f4", 255), "32-bit floats run from 0 to 255, and have no known range"),
        (tiff("f4", -1), "32-bit floats run from -1 to"),
        (tiff("f4", np.nan), "floats are NaN"),
        (tiff("f4", 1e-4), "floats are all so small that it would be read as black"),
        (tiff("i4", 2**30), "32-bit signed integers run from 0 to 1073741824"),
        (tiff("u4", 2**32 - 1), "32-bit integers run from 0 to 4294967295"),
        (tiff("i2", -1000), "16-bit signed integers run from -1000 to 0"),
        (tiff("i1", -100), "8-bit signed integers run from -100 to 0"),
        (tiff("u2", 255), "16-bit integers are all so small"),
        (tiff("u2", 255, channels=3), "16-bit integers are all so small"),
        (tiff(">u2", 255, channels=3), "16-bit integers are all so small"),
        (tiff(">u2", 255, DEFLATED, channels=3), "16-bit integers are all so small"),
        *((png(255, channels), "16-bit integers are all so small") for channels in (2, 3, 4)),
        (tiff("u2", 65535, PLANES, channels=3), "16-bit integers in separate planes"),
        (deflated_planes(255), "16-bit integers are all so small"),
        (tiff(">f4", 1, DEFLATED), "compressed big-endian 32-bit floats"),
        (tiff("f4", 1, channels=3), r"a TIFF with 3 channel\(s\) of 32-bit floats"),
        (tiff("f8", 1), "of 64-bit floats"),
        (tiff("i8", 255), "of 64-bit signed integers"),
        (tiff("f4", 1)[:30], "it is damaged"),
    ],
    ids=lambda _: "",
)
def test_other_samples_are_refused_by_name(tmp_path, content, reason):
    (tmp_path / "scan.tif").write_bytes(content)
    with pytest.raises(thinwire.ThinwireError, match=rf"scan\.tif: .*{reason}"):
        decode(tmp_path / "scan.tif")


def test_a_wide_image_keeps_its_transparency_and_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray((RAMP * 65535).astype("u2")).save(tmp_path / "a.png", transparency=0, exif=exif)
    assert decode(tmp_path / "a.png")[:, 0, 0].tolist() == [255, *GREYS[1:]]


def test_twelve_bits_in_sixteen_are_remarked_on_unless_some_image_is_bright(tmp_path):
    (folder := tmp_path / "train/cells").mkdir(parents=True)
    Image.fromarray((RAMP * 4095).astype("u2")).save(folder / "a.png")
    (folder / "b.tif").write_bytes(tiff("u2", 4095, channels=3))
    assert "have 16 bits but use 12 or fewer" in load_images(tmp_path).remarks[0]
    (folder / "c.tif").write_bytes(tiff("u2", 65535))
    assert not load_images(tmp_path).remarks


@pytest.mark.parametrize(
    ("dtype", "top", "hot", "what", "white"),
    [
        ("u2", 250, 65535, "16 bits but use 12 or fewer", "65,535"),
        ("f4", 0.004, 0, "32-bit floats under 0.062", "1"),
        ("i4", 1, 255, "32-bit signed integers under 16", "255"),
    ],
)
def test_dim_images_are_remarked_on_despite_a_hot_pixel(tmp_path, dtype, top, hot, what, white):
    (folder := tmp_path / "train/cells").mkdir(parents=True)
    values = np.linspace(0, top, 256).reshape(16, 16).astype(dtype)
    values[0, 0] = hot
    Image.fromarray(values).save(folder / "a.tif")
    (remark,) = load_images(tmp_path).remarks
    assert f"have {what} in 99% of their pixels" in remark
    assert remark.endswith(f"white is {white}")


def test_a_stack_is_refused_but_not_an_image_with_thumbnails(tmp_path):
    page, small, path = Image.new("L", (8, 8), 51), Image.new("L", (4, 4)), tmp_path / "scan.tif"
    page.save(path, save_all=True, append_images=[small, small])
    assert decode(path).tolist() == [[[51] * 3] * 8] * 8
    page.save(path, save_all=True, append_images=[small, page.copy()])
    with pytest.raises(thinwire.ThinwireError, match=r"scan\.tif: it is a stack of several pages"):
        decode(path)
