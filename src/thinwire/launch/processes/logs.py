"""A rank's log file, which holds no secret that a report would hide."""

import os
from collections.abc import Callable
from pathlib import Path

from thinwire.diagnose.secrets import redactor

_KEPT_BYTES = 1 << 16
_LONGEST_LINE = 1 << 20
_LONGEST_SECRET = 1 << 13


class Log:
    """Its end is also kept in memory, in case the disk is full."""

    def __init__(self, path: Path, on_failure: Callable[[OSError], None]) -> None:
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._on_failure, self._redact = on_failure, redactor()
        self._unfinished: dict[int, bytes] = {}
        self.tail = b""
        self.size = 0

    def add(self, data: bytes, stream: int = 0) -> bytes:
        """Return what the disk refused. A line waits for its end, as a secret may come in parts."""
        self.tail = (self.tail + data)[-_KEPT_BYTES:]
        self.size += len(data)
        text = self._unfinished.get(stream, b"") + data
        end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        if len(text) - end > _LONGEST_LINE:
            text = self._hidden(text)
            end = len(text) - _LONGEST_SECRET
        self._unfinished[stream] = text[end:]
        return self._write(text[:end])

    def finish(self, stream: int = 0) -> bytes:
        """Write the stream's last line, though it has no end. Return what the disk refused."""
        return self._write(self._unfinished.pop(stream, b""))

    def close(self) -> None:
        self.finish()
        try:
            os.close(self._file)
        except OSError as error:  # A network file system tells of a full disk only now.
            self._on_failure(error)

    def _hidden(self, data: bytes) -> bytes:
        return os.fsencode(self._redact(os.fsdecode(data)))

    def _write(self, data: bytes) -> bytes:
        data = data and self._hidden(data)
        try:
            while data:
                data = data[os.write(self._file, data) :]
        except OSError as error:
            self._on_failure(error)
        return data
