"""Why a file in which no error is found may hide one all the same."""

from collections.abc import Iterable, Iterator

_CONTROLS = bytes({*range(1, 32)} - {*b"\a\b\t\n\v\f\r\x1b"})
_BINARY_SHARE = 0.02
"""Compressed or random bytes have about 9% of those, and text next to none."""
_SAMPLE = 1 << 16
_NOT_LOGS = {
    b"version https://git-lfs": "it is a Git LFS pointer; run `git lfs pull`",
    b"pk\x03\x04": "it is a zip file; unpack it first",
    b"<!doctype html": "it is a web page; download the raw log",
    b"<html": "it is a web page; download the raw log",
    b"{\\rtf": "it is rich text; save it as plain text",
    b"%pdf": "it is a PDF; save it as plain text",
}


class LogSample:
    """The start and the end of a log, kept as its blocks go by."""

    def __init__(self) -> None:
        self._start = self._end = b""

    def of(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
        for block in blocks:
            self._start = self._start or block.lstrip()[:_SAMPLE]
            self._end = block[-_SAMPLE:]
            yield block

    @property
    def is_blank(self) -> bool:
        return not self._start

    @property
    def doubt(self) -> str | None:
        for start, what in _NOT_LOGS.items():
            if self._start[: len(start)].lower() == start:
                return what
        for sample in (self._start, self._end):
            if len(sample) - len(sample.translate(None, _CONTROLS)) > _BINARY_SHARE * len(sample):
                return "it is not text; unpack it, or if it is compressed, name it .gz, .bz2 or .xz"
        return None
