"""Show long work on standard error: a bar on a terminal, and plain lines elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from thinwire.terminal import plain, say

_SECONDS_BETWEEN_PLAIN_LINES = 10


@contextmanager
def progress_bar(
    title: str, total: int | None, *, done: int = 0, redirect: bool = False
) -> Iterator[Callable[..., None]]:
    """Show progress on standard error: a bar on a terminal, and elsewhere a line every 10 seconds.

    Args:
        title: What is being done.
        total: How many items there are, if that is known.
        done: How many of them were done before, as in a run that resumes.
        redirect: Keep the bar below whatever is printed meanwhile, by replacing `sys.stdout` and
            `sys.stderr`. A process that is forked meanwhile inherits the replacements.

    Yields:
        A function to call with the number of items just done, and optionally a new title.
    """
    from rich import console, progress  # It would slow `--help` down.

    is_live, shown_at = sys.stderr.isatty(), time.monotonic()
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=20),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        auto_refresh=False,  # A forked worker could inherit the lock of its thread.
        redirect_stdout=redirect and sys.stdout.isatty(),
        redirect_stderr=redirect,
        transient=True,
    )
    task = bar.add_task(plain(title), total=total, completed=done)

    def advance(count: int, new_title: str = "") -> None:
        nonlocal title, done, shown_at
        title, done = new_title or title, done + count
        if time.monotonic() - shown_at > (0.1 if is_live else _SECONDS_BETWEEN_PLAIN_LINES):
            shown_at = time.monotonic()
            if is_live:
                bar.update(task, description=plain(title), completed=done, refresh=True)
            else:
                say(f"{title}: {done:,}" + (f" of {total:,}" if total else ""))

    with bar if is_live else nullcontext():
        yield advance
