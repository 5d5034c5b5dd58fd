"""Text files to one string of UTF-8 bytes, the same however an editor saved them."""

import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from thinwire import UsageError
from thinwire.recipes.files import visible_files
from thinwire.recipes.memory import must_fit_in_memory
from thinwire.recipes.reading import NotText, open_text, require_text

MAX_BYTES = 2**31
HELD_OUT = 0.05

_PIECE_CHARACTERS = 2**20
_NEVER_SKIPPED = {
    *(".txt", ".md", ".rst", ".tex", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".html"),
    *(".gz", ".bz2", ".xz", ".zst", ".lz4", ".zip", ".7z", ".tar", ".tgz", ".parquet"),
}
"""In a folder, such a file may well hold text that was meant to be trained on."""


@dataclass(frozen=True)
class Corpus:
    train: Tensor
    validation: Tensor
    remarks: list[str]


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
            with must_fit_in_memory(f"the text, as far as {file},"):
                _append(text, file)
        except NotText:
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
    if not path.exists():
        raise NotText(f"{path} is a link that leads nowhere")
    start, end, line = len(text), len(text), 1
    with open_text(path) as file:
        while piece := file.read(_PIECE_CHARACTERS):
            data, line = require_text(piece, path, line), line + piece.count("\n")
            if len(text) + len(data) > MAX_BYTES:
                raise _too_large()
            if content := len(data.rstrip(b"\n")):
                end = len(text) + content
            text += data
    text[end:] = b"\n" * (end > start)


def _too_large() -> UsageError:
    return UsageError(f"the text is larger than {MAX_BYTES >> 30} GiB, which each rank must hold")
