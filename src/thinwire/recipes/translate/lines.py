"""Text with a sentence on each line. Only a line feed ends one, so alignment cannot shift."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from thinwire import ThinwireError
from thinwire.recipes.reading import STANDARD_INPUT, open_text, require_text, shown

LONGEST_LINE = 2**20
"""Characters."""

_CHUNK_CHARACTERS = 2**18


class Chunk(NamedTuple):
    path: Path
    first_line: int
    lines: list[str]


def read_lines(path: Path, *, may_be_joined: bool = True) -> Iterator[str]:
    """As they arrive, without their ends. The file may be compressed."""
    with open_text(path, "\n", is_stdin=path == STANDARD_INPUT) as file:
        if b"\n" not in (start := file.buffer.peek(2**16)) and start.count(b"\r") > 1:
            file.reconfigure(newline="\r")  # As old Macs end their lines.
        for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE + 1), ""), 1):
            require_text(line, path, number)
            if len(line) > LONGEST_LINE:
                raise ThinwireError(
                    f"{shown(path)}, line {number:,}, is over {LONGEST_LINE:,} characters long. "
                    "Put each sentence on its own line"
                )
            # Files that were joined with `cat` have a byte-order mark at each seam.
            yield line.removeprefix("\ufeff" * may_be_joined).rstrip("\r\n")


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
