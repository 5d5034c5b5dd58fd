"""Note what a rank of `thinwire compare` reads and writes. It must not import torch.

All processes add to one file, a JSON line of kind, name and state for each first access.
"""

import json
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from thinwire.data.cache.fingerprints import Fingerprints, Kind, names_in, stamp
from thinwire.data.cache.libraries import library_at
from thinwire.data.cache.watching import unwatched, watching
from thinwire.diagnose.secrets import redactor
from thinwire.launch.in_rank.measuring import TRACE_VARIABLE
from thinwire.terminal import say

WEIGHTS = "weights"
"""In place of a kind: the run has saved its trained model in this file."""

_for_life = ExitStack()


def start() -> None:
    if not (trace := os.environ.get(TRACE_VARIABLE)):
        return
    noted, hide = set[tuple[Kind, str]](), redactor()
    # A process that a rank starts elsewhere means other files by its relative paths.
    here = Path.cwd()
    has_moved = os.environ.setdefault(f"{TRACE_VARIABLE}_FROM", str(here)) != str(here)

    def note(kind: Kind, name: str) -> None:
        if (kind, name) not in noted:
            noted.add((kind, name))
            name = str(here / name) if has_moved and kind.is_of_a_path else name
            append(Path(trace), [kind, hide(name), _state(kind, name, hide)])

    for module in list(sys.modules.values()):
        if library := library_at(getattr(module, "__dict__", {}).get("__file__") or ""):
            note(Kind.LIBRARY, library)
    _for_life.enter_context(watching(note))


def note_weights(file: object) -> None:
    if (trace := os.environ.get(TRACE_VARIABLE)) and isinstance(file, str | os.PathLike):
        with unwatched():
            append(Path(trace), [WEIGHTS, "", stamp(os.fspath(file))])


def append(path: Path, value: object) -> None:
    """It ends the process if it cannot, since a script might catch the error and go on."""
    try:
        with path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(value) + "\n")
    except OSError as error:
        say(f"cannot write to {path.parent}: {error.strerror}", "error")
        os._exit(1)


def _state(kind: Kind, name: str, hide: Callable[[str], str]) -> str | list[str]:
    if kind is Kind.FOLDER:
        return list(map(hide, names_in(name)))
    if kind is Kind.LINK:
        return Fingerprints({}).take(kind, name)
    return stamp(name) if kind.is_of_a_path else ""
