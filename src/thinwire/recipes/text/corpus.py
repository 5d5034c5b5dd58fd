"""Text files to one string of UTF-8 bytes, the same however an editor saved them."""

import codecs
import gzip
import io
import sysconfig
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from thinwire.basics.files import LFS_POINTER
from thinwire.errors import ThinwireError, UsageError
from thinwire.recipes.files import visible_files
from thinwire.recipes.memory import holding

MAX_BYTES = 2**31
HELD_OUT = 0.05

_PIECE_CHARACTERS = 2**20
_ANNEX_POINTER = b"/annex/objects/"
_NEVER_SKIPPED = {
    *(".txt", ".md", ".rst", ".tex", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".html"),
    *(".gz", ".bz2", ".xz", ".zst", ".lz4", ".zip", ".7z", ".tar", ".tgz", ".parquet"),
}
"""In a folder, such a file may well hold text that was meant to be trained on."""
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
    if sum(file.stat().st_size for file in files if file.exists()) > MAX_BYTES:
        raise _too_large()

    text, skipped = bytearray(), []
    for file in files:
        start = len(text)
        try:
            with holding(f"the text, as far as {file},"):
                _append(text, file)
        except _NotText:
            if file in paths or _NEVER_SKIPPED.intersection(map(str.lower, file.suffixes)):
                raise
            del text[start:]
            skipped.append(file)

    needed = round((context + 1) / HELD_OUT)
    if len(text) < needed:
        raise UsageError(
            f"the text has {len(text):,} bytes, and a context of {context} needs at least "
            f"{needed:,}; give more text, or lower --context"
        )
    remarks = [
        f"skipped {len(skipped)} file(s) that are not text, such as {f}" for f in skipped[:1]
    ]
    data = torch.frombuffer(text, dtype=torch.uint8)
    held_out = round(len(data) * HELD_OUT)
    return Corpus(data[:-held_out], data[-held_out:], remarks)


def _append(text: bytearray, path: Path) -> None:
    """Piece by piece, so that memory holds it only once. It ends in one newline."""
    start = end = len(text)
    for piece in _pieces_of(path):
        if "\0" in piece:
            raise _NotText(
                f"{path} holds zero bytes, so it is not text. If it is an archive, unpack it; if "
                "it is UTF-16, save it as UTF-8"
            )
        try:
            data = piece.encode()
        except UnicodeEncodeError as error:
            line = text.count(b"\n", start) + piece.count("\n", 0, error.start) + 1
            raise ThinwireError(
                f"{path}, line {line:,}, is not UTF-8. Convert it from its own encoding, as with "
                "`iconv -f windows-1252 -t utf-8`; or if it is an archive, unpack it"
            ) from None
        if len(text) == start and data.startswith(LFS_POINTER):
            raise ThinwireError(f"{path} is a Git LFS pointer; run `git lfs pull`")
        if len(text) == start and data.startswith(_ANNEX_POINTER):
            raise ThinwireError(f"{path} is a git-annex pointer; run `git annex get`")
        if len(text) + len(data) > MAX_BYTES:
            raise _too_large()
        if content := len(data.rstrip(b"\n")):
            end = len(text) + content
        text += data
    text[end:] = b"\n" * (end > start)


def _pieces_of(path: Path) -> Iterator[str]:
    if not path.exists():
        raise _NotText(f"{path} is a link that leads nowhere")
    with path.open("rb") as file:
        source = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
        try:
            start = source.peek(4)
            encoding = next(
                (e for mark, e in _MARKS.items() if start.startswith(mark)), "utf-8-sig"
            )
            decoded = io.TextIOWrapper(source, encoding, "surrogateescape")
            while piece := decoded.read(_PIECE_CHARACTERS):
                yield piece
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ThinwireError(f"{path} is a damaged gzip file ({error})") from None
        except UnicodeError:
            raise _NotText(f"{path} is damaged {encoding.upper()}") from None


def _too_large() -> UsageError:
    return UsageError(f"the text is larger than {MAX_BYTES >> 30} GiB, which each rank must hold")
