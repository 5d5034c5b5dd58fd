"""Folders to write in, and folders to read, with the clutter that systems and tools leave."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from thinwire.basics.run_folders import make_run_folder
from thinwire.errors import ThinwireError, UsageError

_CLUTTER = {"__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini"}
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_OF_A_RUN = (
    *(".*.partial", ".gitignore", ".lock", ".rank-*", "run.json", "attempt-*", "diagnosis.json"),
    *("model.safetensors", "best.safetensors", "checkpoint*.pt", "step-*", "unusable-*"),
    *("metrics.jsonl", "tensorboard", "bad-samples.jsonl", "previous-*", "anchors"),
    *("between-saves", ".closing-*"),
    *("replay", "store", "samplers", "set-aside"),
)


def open_run_folder(folder: Path) -> None:
    """Make it, private and ignored by git, before anything is written there."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"--run-dir {folder} is a file, not a folder")
    make_run_folder(folder, _OF_A_RUN)


@contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    """Python's error for a write that fails, as on a full disk, names no place."""
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise ThinwireError(f"cannot write in {folder}: {error.strerror}") from None


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in _CLUTTER


def visible_entries(folder: Path) -> list[Path]:
    return [folder / name for name in sorted(filter(is_visible, os.listdir(folder)))]  # noqa: PTH208


def visible_files(folder: Path, _ancestors: frozenset[Path] = frozenset()) -> list[Path]:
    """Every file below `folder`, in sorted order. Links are followed, but not in circles."""
    if (real := folder.resolve()) in _ancestors:
        return []
    files = []
    for entry in visible_entries(folder):
        if entry.is_file() or not entry.exists():  # A broken link is a file to complain of.
            files.append(entry)
        elif entry.is_dir():
            files += visible_files(entry, _ancestors | {real})
    return files
