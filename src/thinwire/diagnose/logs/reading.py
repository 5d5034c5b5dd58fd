"""A log of any size, encoding or compression, as blocks of whole lines in UTF-8."""

import bz2
import codecs
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from gzip import GzipFile
from typing import IO, Any

from thinwire.errors import ThinwireError

BLOCK = 1 << 20
MAX_BYTES = 16 << 30
TOO_LARGE = f"it is over {MAX_BYTES >> 30} GiB; give its end, from `tail`"

_COMPRESSED: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": lambda file: GzipFile(fileobj=file),
    b"BZh": bz2.BZ2File,
    b"\xfd7zXZ": lzma.LZMAFile,
}
_ARCHIVES = {b"PK\x03\x04": "a zip file", b"\x28\xb5\x2f\xfd": "compressed with zstd"}
# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class Unreadable(ThinwireError):
    pass


def blocks(file: IO[bytes], remarks: list[str]) -> Iterator[bytes]:
    """Each ends in a newline. A line longer than a block is split."""
    rest = b""
    for data in _as_utf_8(_decompressed(file, remarks)):
        data = (rest + data).replace(b"\0", b"")  # A crash or a rotation leaves runs of zeros.
        # A final "\r" waits, since it may be half of "\r\n".
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
        if not end and len(data) >= BLOCK:
            data, end = data + b"\n", len(data) + 1
        block, rest = data[:end], data[end:]
        if block:
            yield block
    if rest:
        yield rest + b"\n"


def _decompressed(file: IO[bytes], remarks: list[str]) -> Iterator[bytes]:
    start = file.read(8)
    for magic, kind in _ARCHIVES.items():
        if start.startswith(magic):
            raise Unreadable(f"it is {kind}; unpack it first")
    source: Any = io.BufferedReader(_Rewound(start, file), BLOCK)
    opener = next((way for magic, way in _COMPRESSED.items() if start.startswith(magic)), None)
    source = opener(source) if opener else source
    pending, total = bytearray(), 0
    try:
        while data := source.read1(BLOCK):
            if (total := total + len(data)) > MAX_BYTES:
                raise Unreadable(TOO_LARGE)
            pending += data
            if len(pending) >= BLOCK:
                yield bytes(pending)
                pending.clear()
    except MemoryError:
        raise Unreadable("unpacking it takes more memory than is available") from None
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        if not opener or not total:
            raise Unreadable(str(error)) from None
        remarks.append(f"the compressed file is damaged after {total:,} bytes ({error})")
    yield bytes(pending)


def _as_utf_8(chunks: Iterator[bytes]) -> Iterator[bytes]:
    first = next(chunks)
    encoding = _wide_encoding(first)
    if encoding is None:
        yield first.removeprefix(codecs.BOM_UTF8)
        yield from chunks
        return
    decoder = codecs.getincrementaldecoder(encoding)("replace")
    yield decoder.decode(first).encode()
    for chunk in chunks:
        yield decoder.decode(chunk).encode()


def _wide_encoding(start: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    even, odd = (start[offset:2000:2] for offset in (0, 1))
    for zeros, others, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if zeros.count(0) > len(zeros) / 2 and others.count(0) < len(others) / 10:
            return encoding
    return None


class _Rewound(io.RawIOBase):
    """A stream with its first bytes put back, since a pipe cannot seek."""

    def __init__(self, start: bytes, rest: IO[bytes]) -> None:
        self._start, self._rest = start, rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data, self._start = self._start + self._rest.read(len(buffer) - len(self._start)), b""
        buffer[: len(data)] = data
        return len(data)
