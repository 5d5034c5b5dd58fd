"""Copy a rank's output to its log, without the secrets that reports hide."""

import os
import re
from pathlib import Path

from thinwire.diagnose.secrets import redactor

_PIPE_BYTES = 2**20
"""The most that a pipe can hold, and the longest line that is waited for."""


class Log:
    def __init__(self, pipe: int, path: Path, *, keeps_output: bool) -> None:
        os.set_blocking(pipe, False)
        self._pipe, self._path, self._hide = pipe, path, redactor()
        self._output = bytearray() if keeps_output else None
        self._unfinished = b""
        self.trouble: int | None = None
        """The error number of a write that failed."""
        self._write(b"", "wb")

    def copy(self) -> None:
        """Only whole lines, since half a secret would not be recognised."""
        try:
            data = os.read(self._pipe, _PIPE_BYTES)
        except BlockingIOError:
            return
        if self._output is not None:
            self._output += data
        data = self._unfinished + data
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        end = end if len(data) - end < _PIPE_BYTES else len(data)
        self._unfinished = data[end:]
        self._write(data[:end])

    def finish(self) -> str:
        """The output as it was printed, if that is kept."""
        self.copy()
        self._write(self._unfinished)
        os.close(self._pipe)
        return re.sub(r"\r\n?", "\n", (self._output or b"").decode(errors="replace"))

    def _write(self, data: bytes, mode: str = "ab") -> None:
        try:
            with self._path.open(mode) as file:
                file.write(self._hide(data.decode(errors="replace")).encode())
        except OSError as error:
            self.trouble = error.errno
