"""A log of any size, as blocks of whole lines in UTF-8."""

import bz2
import codecs
import gzip
import itertools
import json
import lzma
import zlib
from collections.abc import Callable, Iterator
from io import BufferedIOBase
from pathlib import Path
from typing import Any

from thinwire.errors import ThinwireError

BLOCK = 1 << 20
MAX_BYTES = 16 << 30
TOO_LARGE = f"it is over {MAX_BYTES >> 30} GiB; give its end, from `tail`"

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


class Unreadable(ThinwireError):
    pass


def open_log(path: Path) -> BufferedIOBase:
    return _OPENERS.get(path.suffix, open)(path, "rb")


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
