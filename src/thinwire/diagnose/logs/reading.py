"""A log of any size, as blocks of whole lines in UTF-8."""

import bz2
import codecs
import gzip
import itertools
import json
import lzma
import zlib
from collections.abc import Callable, Iterable, Iterator
from io import BufferedIOBase
from pathlib import Path
from typing import Any

from thinwire.errors import ThinwireError

BLOCK = 1 << 20
MAX_BYTES = 16 << 30
TOO_LARGE = f"it is over {MAX_BYTES >> 30} GiB; give its end, from `tail`"

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}

_CONTROLS = bytes({*range(1, 32)} - {*b"\a\b\t\n\v\f\r\x1b"})
_BINARY_SHARE = 0.02
"""Compressed or random bytes have about 9% of those, and text next to none."""
_SAMPLE = 1 << 16
_NOT_LOGS = {
    b"version https://git-lfs": "it is a Git LFS pointer; run `git lfs pull`",
    b"pk\x03\x04": "it is a zip file; unpack it first",
    b"<!doctype html": "it is a web page; download the raw log",
    b"<html": "it is a web page; download the raw log",
    b"{\\rtf": "it is rich text; save it as plain text",
    b"%pdf": "it is a PDF; save it as plain text",
}


class Unreadable(ThinwireError):
    pass


def open_log(path: Path) -> BufferedIOBase:
    suffix = next((each for each in map(str.lower, path.suffixes[::-1]) if each in _OPENERS), "")
    return _OPENERS.get(suffix, open)(path, "rb")


def blocks(file: BufferedIOBase, remarks: list[str]) -> Iterator[bytes]:
    """Each ends in a newline. A line longer than a block is split."""
    chunks, rest = _chunks(file, remarks), b""
    first = next(chunks)
    # A crash or a rotation leaves runs of zeros, so they are no sign of UTF-16, and are dropped.
    encoding = json.detect_encoding(first[:4].replace(b"\0", b" "))
    for text in codecs.iterdecode(itertools.chain([first], chunks), encoding, "replace"):
        data = (rest + text.encode()).replace(b"\0", b"")
        # A final "\r" waits, since it may be half of "\r\n".
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
        if not end and len(data) >= BLOCK:
            data, end = data + b"\n", len(data) + 1
        block, rest = data[:end], data[end:]
        if block:
            yield block
    if rest:
        yield rest + b"\n"


def _chunks(file: BufferedIOBase, remarks: list[str]) -> Iterator[bytes]:
    """What can be read of a damaged file still counts."""
    pending, total = bytearray(), 0
    try:
        while data := file.read1(BLOCK):
            if (total := total + len(data)) > MAX_BYTES:
                raise Unreadable(TOO_LARGE)
            pending += data
            if len(pending) >= BLOCK:
                yield bytes(pending)
                pending.clear()
    except MemoryError:
        raise Unreadable("unpacking it takes more memory than is available") from None
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        if not total:
            raise Unreadable(str(error)) from None
        remarks.append(f"the file is damaged after {total:,} bytes ({error})")
    yield bytes(pending)


class LogSample:
    """The start and the end of a log, kept as its blocks go by."""

    def __init__(self) -> None:
        self._start = self._end = b""

    def of(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
        for block in blocks:
            self._start = self._start or block.lstrip()[:_SAMPLE]
            self._end = block[-_SAMPLE:]
            yield block

    @property
    def is_blank(self) -> bool:
        return not self._start

    @property
    def doubt(self) -> str | None:
        """Why a file in which no error is found may hide one all the same."""
        for start, what in _NOT_LOGS.items():
            if self._start[: len(start)].lower() == start:
                return what
        for sample in (self._start, self._end):
            if len(sample) - len(sample.translate(None, _CONTROLS)) > _BINARY_SHARE * len(sample):
                return "it is not text; unpack it, or if it is compressed, name it .gz, .bz2 or .xz"
        return None
