"""Bad videos and events, gathered so that one message names them all."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from thinwire import ThinwireError
from thinwire.console import plain
from thinwire.recipes.files import writing_in

_MOST_SHOWN = 20


class BadVideos:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.errors: dict[str, str] = {}

    def add(self, subject: str, error: str) -> None:
        self.errors.setdefault(subject, error)

    @contextmanager
    def noting(self, subject: str) -> Iterator[None]:
        try:
            yield
        except ThinwireError as error:
            self.add(subject, str(error))
        except OSError as error:
            self.add(subject, f"{error.filename}: {error.strerror}")

    def check_limit(self) -> list[str]:
        """Raise if there are too many. Otherwise return the warning that they call for, if any."""
        lines = [f"  {subject}: {error}" for subject, error in self.errors.items()]
        count = len(lines)
        counted = "1 video or event is" if count == 1 else f"{count:,} videos or events are"
        if count <= self._limit:
            return ["\n".join([f"{counted} bad, and left out:", *lines])] if count else []
        if count > _MOST_SHOWN:
            with (
                writing_in(Path(tempfile.gettempdir())),
                tempfile.NamedTemporaryFile(
                    prefix="bad-videos-", suffix=".txt", delete=False
                ) as file,
            ):
                file.write(plain("\n".join([*lines, ""])).encode())
            lines[_MOST_SHOWN:] = [f"  and {count - _MOST_SHOWN:,} more. All are in {file.name}"]
        title = f"{counted} bad, and --max-bad is {self._limit}:"
        advice = f"Fix or remove them, or pass over them with --max-bad {count}."
        raise ThinwireError("\n".join([title, *lines, advice]))
