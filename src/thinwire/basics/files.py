"""Files that are whole or absent, even after a kill, a power cut or a full disk."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

LFS_POINTER = b"version https://git-lfs"
"""How the stand-in begins that a clone has for a file until `git lfs pull`."""


@contextmanager
def replacing(path: str | os.PathLike[str], *, durable: bool = False) -> Iterator[Path]:
    """Write a file so that a kill or an error leaves either the old one or the whole new one.

    Args:
        path: The file to write. It need not exist, but its folder must.
        durable: Also wait until it is on the disk, so that it survives a power cut.

    Yields:
        A temporary name to write to, which then takes the place of `path` in one move.
    """
    partial = Path(path).with_name(f".{Path(path).name}.{os.urandom(4).hex()}.partial")
    try:
        yield partial
        if durable:
            flush(partial)
        partial.replace(path)
        if durable:
            flush(partial.parent)
    finally:
        partial.unlink(missing_ok=True)


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some file systems cannot do this for folders.
            raise
    finally:
        os.close(descriptor)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
