"""Text files to one string of UTF-8 bytes, the same however an editor saved them."""

import codecs
import gzip
import sysconfig
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from thinwire.errors import ThinwireError, UsageError
from thinwire.recipes.files import visible_files

MAX_BYTES = 2**31
HELD_OUT = 0.05

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@dataclass(frozen=True)
class Corpus:
    train: Tensor
    validation: Tensor
    remarks: list[str]


class _NotText(ThinwireError):
    pass


def load_corpus(paths: Sequence[Path], context: int) -> Corpus:
    """Join the files, and hold out the end. Without paths, use the standard library's modules."""
    paths = paths or sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    if missing := [path for path in paths if not path.exists()]:
        raise UsageError(f"there is no file or folder {missing[0]}")
    files = [file for path in paths for file in (visible_files(path) if path.is_dir() else [path])]
    files = [file for file in files if file.exists()]  # Source trees are full of broken links.
    if sum(file.stat().st_size for file in files) > MAX_BYTES:
        raise _too_large()

    text, skipped, legacy = bytearray(), [], []
    for file in files:
        try:
            content, guessed = _read(file, MAX_BYTES - len(text))
        except _NotText:
            if file in paths:
                raise
            skipped.append(file)
            continue
        text += content
        if guessed:
            legacy.append(file)

    needed = round((context + 1) / HELD_OUT)
    if len(text) < needed:
        raise UsageError(
            f"the text has {len(text):,} bytes, and a context of {context} needs at least "
            f"{needed:,}; give more text, or lower --context"
        )
    remarks = [
        f"{wording.format(len(group))}, such as {group[0]}"
        for group, wording in (
            (skipped, "skipped {} file(s) that are not text"),
            (legacy, "read {} file(s) that are not UTF-8 as Windows-1252"),
        )
        if group
    ]
    data = torch.frombuffer(text, dtype=torch.uint8)
    held_out = round(len(data) * HELD_OUT)
    return Corpus(data[:-held_out], data[-held_out:], remarks)


def _read(path: Path, room: int) -> tuple[bytes, bool]:
    """The text, ending in one newline, and whether its encoding had to be guessed."""
    with path.open("rb") as file:
        try:
            source = gzip.open(file) if file.peek(2)[:2] == b"\x1f\x8b" else file  # noqa: SIM115
            chunks = []
            while chunk := source.read(1 << 24):
                chunks.append(chunk)
                if (room := room - len(chunk)) < 0:
                    raise _too_large()
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ThinwireError(f"{path} is a damaged gzip file ({error})") from None
    raw = b"".join(chunks)
    encoding = next((name for mark, name in _MARKS.items() if raw.startswith(mark)), "utf-8-sig")
    try:
        text, guessed = raw.decode(encoding), False
    except UnicodeDecodeError as error:
        if encoding != "utf-8-sig":
            raise _NotText(f"{path} is damaged {encoding.upper()}, at byte {error.start}") from None
        text, guessed = _decode_mixed(raw), True
    if "\0" in text:
        raise _NotText(
            f"{path} holds zero bytes, so it is not text; if it is UTF-16, save as UTF-8"
        )
    text = text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\n")
    return (text + "\n").encode() if text else b"", guessed


def _decode_mixed(raw: bytes) -> str:
    """UTF-8 where it is valid, so that one stray byte does not garble the rest."""
    stray = {0xDC00 + byte: bytes([byte]).decode("cp1252", "replace") for byte in range(128, 256)}
    return raw.decode("utf-8-sig", "surrogateescape").translate(stray)


def _too_large() -> UsageError:
    return UsageError(f"the text is larger than {MAX_BYTES >> 30} GiB, which each rank must hold")
