"""Folders for what a run writes: private to their user, and ignored by git."""

import contextlib
import os
import stat
from collections.abc import Sequence
from pathlib import Path

from thinwire.basics.files import replacing
from thinwire.errors import ThinwireError

IGNORE_FILE = ".gitignore"

_IGNORE_ALL = "# Written by thinwire: this folder holds the output of a run.\n*\n"


def make_run_folder(path: Path, own_files: Sequence[str] = ()) -> None:
    """Make the folder, or take over one that holds nothing but `own_files`, which are globs.

    Any other folder that exists is the user's own, such as `.`, and stays as it is. Several
    processes may call this at once.
    """
    try:
        try:
            path.mkdir(mode=0o700, parents=True)
        except FileExistsError:
            if not _is_only_for_runs(path, own_files):
                return
            with contextlib.suppress(PermissionError):  # Some file systems have no modes.
                path.chmod(stat.S_IMODE(path.stat().st_mode) & ~0o077)
        if not (path / IGNORE_FILE).exists():
            with replacing(path / IGNORE_FILE) as partial:
                partial.touch(0o600)
                partial.write_text(_IGNORE_ALL)
    except OSError as error:
        raise ThinwireError(f"cannot write to the folder {path}: {error.strerror}") from error


def _is_only_for_runs(path: Path, own_files: Sequence[str]) -> bool:
    holds_more = any(not any(map(entry.match, own_files)) for entry in path.iterdir())
    facts = path.stat()
    is_shared = facts.st_uid != os.geteuid() or facts.st_mode & stat.S_ISVTX or path.is_mount()
    return not (holds_more or is_shared or path.samefile(os.curdir))
