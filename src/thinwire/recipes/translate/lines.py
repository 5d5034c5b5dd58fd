"""Text with a sentence on each line. Only a line feed ends one, so alignment cannot shift."""

import codecs
import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from thinwire.basics.files import LFS_POINTER
from thinwire.errors import ThinwireError, UsageError

STANDARD_INPUT = Path("-")
LONGEST_LINE = 2**20
"""Characters."""

_CHUNK_CHARACTERS = 2**18
_BOM = "\ufeff"
_UNDECODED = re.compile("[\udc80-\udcff]")
_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class Chunk(NamedTuple):
    path: Path
    first_line: int
    lines: list[str]


def shown(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


def read_lines(path: Path, *, may_be_joined: bool = True) -> Iterator[str]:
    """As they arrive, without their ends. The file may be gzipped."""
    number = 0
    try:
        with _opened(path) as file:
            while line := file.readline(LONGEST_LINE + 1):
                number += 1
                _require_text(line, path, number)
                # Files that were joined with `cat` have a mark at each seam.
                yield line.removeprefix(_BOM * (may_be_joined or number == 1)).rstrip("\r\n")
    except (EOFError, UnicodeError, gzip.BadGzipFile, zlib.error) as error:
        raise ThinwireError(f"{shown(path)} is damaged after line {number:,}: {error}") from None


def read_chunks(path: Path) -> Iterator[Chunk]:
    chunk, size = Chunk(path, 1, []), 0
    for line in read_lines(path):
        chunk.lines.append(line)
        if (size := size + len(line) + 1) >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = Chunk(path, chunk.first_line + len(chunk.lines), []), 0
    if chunk.lines:
        yield chunk


def require_aligned(counts: dict[Path, int]) -> None:
    short, long = min(counts, key=counts.__getitem__), max(counts, key=counts.__getitem__)
    if (fewer := counts[short]) != (more := counts[long]):
        raise ThinwireError(
            f"{shown(long)} has {more:,} lines, but {shown(short)} has {fewer:,}, so line "
            f"{fewer + 1:,} has no partner. The files must match line for line, empty ones too"
        )


@contextmanager
def _opened(path: Path) -> Iterator[io.TextIOWrapper]:
    if path != STANDARD_INPUT and not path.exists():
        raise UsageError(f"there is no file {path}")
    source = sys.stdin.fileno() if path == STANDARD_INPUT else path
    with io.BufferedReader(io.FileIO(source, closefd=path != STANDARD_INPUT), 2**16) as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        start = file.peek(2**16)
        if start.startswith(LFS_POINTER):
            raise ThinwireError(f"{shown(path)} is a Git LFS pointer; run `git lfs pull`")
        encoding = next((e for mark, e in _ENCODINGS.items() if start.startswith(mark)), "utf-8")
        is_from_an_old_mac = b"\n" not in start and start.count(b"\r") > 1
        yield io.TextIOWrapper(
            file, encoding, "surrogateescape", newline="\r" if is_from_an_old_mac else "\n"
        )


def _require_text(line: str, path: Path, number: int) -> None:
    if len(line) > LONGEST_LINE:
        problem = f"is over {LONGEST_LINE:,} characters long. Put each sentence on its own line"
    elif "\0" in line:
        problem = "has a zero byte. If it is UTF-16 without a byte-order mark, save it as UTF-8"
    elif odd := _UNDECODED.search(line):
        problem = (
            f"is not UTF-8: it has byte {ord(odd[0]) & 0xFF:#04x} at character {odd.start() + 1}. "
            "Convert the file, as with `iconv -f windows-1252 -t utf-8`"
        )
    else:
        return
    raise ThinwireError(f"{shown(path)}, line {number:,}, {problem}")
