"""Open a user's file, which may be compressed, and refuse what is not its content."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from xopen import xopen

from thinwire import ThinwireError, UsageError

STANDARD_INPUT = Path("-")
LFS_POINTER = b"version https://git-lfs"


class NotText(ThinwireError):
    """The file is of another kind, and not merely text in another encoding."""


def shown(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


def require_fetched(path: Path, start: bytes) -> None:
    """A clone has a small pointer in place of each large file, until that is fetched."""
    if start.startswith(LFS_POINTER):
        raise ThinwireError(f"{shown(path)} is a Git LFS pointer; run `git lfs pull`")
    if start.startswith(b"/annex/objects/"):
        raise ThinwireError(f"{shown(path)} is a git-annex pointer; run `git annex get`")


@contextmanager
def open_bytes(path: Path, *, is_stdin: bool = False) -> Iterator[Any]:
    if not is_stdin and (not path.exists() or path.is_dir()):
        raise UsageError(f"there is no file {path}")
    # xopen must not see the name, since a browser may unpack a download and leave its suffix.
    with io.FileIO(0 if is_stdin else path, closefd=not is_stdin) as raw:
        raw.name = ""
        try:
            yield xopen(io.BufferedReader(raw, 2**16), "rb", threads=0)
        except (ThinwireError, MemoryError):
            raise
        except Exception as error:  # Each decompressor and decoder has errors of its own.
            kind = NotText if isinstance(error, UnicodeError) else ThinwireError
            raise kind(f"{shown(path)} is damaged ({error})") from None


@contextmanager
def open_text(path: Path, newline: str | None = None, *, is_stdin: bool = False) -> Iterator[Any]:
    """UTF-8, or what its byte-order mark says. Pass what you read to `require_text`."""
    with open_bytes(path, is_stdin=is_stdin) as file:
        encoding = json.detect_encoding(start := file.peek(64)[:64])
        if encoding.endswith(("-le", "-be")):  # It has no mark, and so may well be binary.
            require_text("\0", path)
        require_fetched(path, start.decode(encoding, "ignore").encode())
        yield io.TextIOWrapper(file, encoding, "surrogateescape", newline)


def require_text(text: str, path: Path, first_line: int = 1) -> bytes:
    """Return it as UTF-8."""

    def line_of(place: int) -> str:
        line = first_line + text.count("\n", 0, place)
        return f"{shown(path)}, line {line:,},"

    if "\0" in text:
        raise NotText(
            line_of(text.index("\0")) + " has a zero byte, so it is not text. If it is an archive, "
            "unpack it; if it is UTF-16 without a byte-order mark, save it as UTF-8"
        )
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise ThinwireError(
            f"{line_of(error.start)} is not UTF-8: it has byte {ord(text[error.start]) & 0xFF:#x}. "
            "Save it as UTF-8, as with `iconv -f windows-1252 -t utf-8`"
        ) from None
