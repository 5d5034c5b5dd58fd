"""Show a long scan on standard error: a bar on a terminal, and plain lines elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from thinwire.terminal import plain, say

_SECONDS_BETWEEN_PLAIN_LINES = 10


@contextmanager
def progress_bar(title: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the number of items just done."""
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=30),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=Console(stderr=True),
        # No thread and no redirection, either of which a forked worker would inherit.
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
        transient=True,
    )
    task, is_live = bar.add_task(plain(title), total=total), sys.stderr.isatty()
    done, shown_at = 0, time.monotonic()

    def advance(count: int) -> None:
        nonlocal done, shown_at
        done += count
        if time.monotonic() - shown_at > (0.1 if is_live else _SECONDS_BETWEEN_PLAIN_LINES):
            shown_at = time.monotonic()
            if is_live:
                bar.update(task, completed=done, refresh=True)
            else:
                say(f"{title}: {done:,}" + (f" of {total:,}" if total else ""))

    if is_live:
        with bar:
            yield advance
    else:
        yield advance
