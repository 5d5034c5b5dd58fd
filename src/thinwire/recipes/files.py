"""Folders as people have them, with the clutter that systems and tools leave."""

import os
from pathlib import Path

_CLUTTER = {"__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini"}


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
