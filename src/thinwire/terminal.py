"""Messages for people. Whatever they quote stays text: it is never markup or an escape sequence."""

import io
import os
import re
import sys
import warnings
from typing import Any, TextIO

from thinwire.errors import ThinwireError, ThinwireWarning, UsageError

RANK_PROCESS_VARIABLE = "THINWIRE_RANK_PROCESS"
"""The id of the process that is a supervised rank. Its children inherit it, and differ."""

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOURS = {"error": "1;31", "warning": "1;33", "note": "1;36"}


def plain(text: str) -> str:
    """Spell out control characters other than tabs and line ends, so any text is safe to print."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def takes_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR")


def tinted(label: str, level: str) -> str:
    return f"\x1b[{_COLOURS[level]}m{label}\x1b[0m"


def say(text: str, level: str = "") -> None:
    """Write one message to standard error, where it cannot mix with a script's results.

    Args:
        text: The message. Control characters in it are spelled out.
        level: "note", "warning" or "error", which goes before it, in colour on a terminal.
    """
    label = f"thinwire: {level}:" if level else "thinwire:"
    if level and takes_colour(sys.stderr):
        label = tinted(label, level)
    # One write, so that ranks do not interleave within a message.
    sys.stderr.write(f"{label} {plain(text)}\n")
    sys.stderr.flush()


def report(error: ThinwireError) -> int:
    """Print the error and return the exit status that it calls for."""
    if os.environ.get(RANK_PROCESS_VARIABLE) == str(os.getpid()):
        # In a supervised rank the agent takes it, and prints one message for all ranks.
        sys.last_value = error
        sys.excepthook(type(error), error.with_traceback(None), None)
    else:
        say(str(error), "error")
    return 2 if isinstance(error, UsageError) else 1


def survive_any_encoding() -> None:
    """A terminal that is not UTF-8 gets a "?" for what it lacks, and no crash."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")


def show_warnings_as_messages() -> None:
    others = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
        if issubclass(category, ThinwireWarning):
            say(str(message), "warning")
        else:
            others(message, category, *place, **more)

    warnings.showwarning = show


def in_bytes(count: float) -> str:
    """A number of bytes for people to read, such as "78 kB"."""
    for unit in ("B", "kB", "MB", "GB"):
        if abs(count) < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def table(header: list[str], rows: list[list[str]]) -> str:
    """Aligned columns: the first to the left, as it holds names, and the rest to the right."""
    lines = [[plain(cell) for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
        for name, *cells in lines
    )
