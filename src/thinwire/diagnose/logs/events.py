"""Turn interleaved lines into events: exceptions with their stacks, and notable single lines."""

import re
from collections import deque
from dataclasses import dataclass, field
from typing import Literal

from thinwire.diagnose.frames import Frame
from thinwire.diagnose.logs.lines import clean, unfolded

NOTABLE_WORDS = (
    *("error", "exception", "traceback", "fail", "warn", "fatal", "abort", "kill", "signal"),
    *("terminat", "assert", "fault", "cannot", "can't", "not ", "unable", "timeout", "timed out"),
    *("memory", "nan", "inf ", "inf,", "cancel", "no ", "invalid", "cuda", "hangup", "illegal"),
    *("corrupt", "nccl", "due to", "too ", "mismatch", "already", "scale", "exit", "stopped"),
    *("waiting", "unsupported", "undefined", "quota", "submitted", "finite", "interrupt", "numpy"),
)
"""Outside an exception, only a line with one of these is compared with the rules."""

_NOTABLE = re.compile("|".join(map(re.escape, NOTABLE_WORDS)))
_HEADER = re.compile(r"Traceback \(most recent call last\)")
_TYPED = r"(?:[A-Za-z_]\w{0,60}\.){0,12}\w{0,60}?(?:Error|Exception|Interrupt)"
_EXCEPTION = re.compile(rf"(?<![\w.'\"`])({_TYPED})(?:: |:?$)")
_OTHER_EXCEPTION = re.compile(r"(?:[A-Za-z_]\w*+\.)++\w++(?::|$)|(?:[A-Z][a-z\d]++){2,}+(?::|$)")
_NATIVE = re.compile(
    r"what\(\): +|terminating (?:with|due to) uncaught exception|Fatal Python error: "
)
_USAGE = re.compile(r"[\w./-]{1,100}: error: (?:unrecognized|argument|the following|invalid)")
_RICH_FRAME = re.compile(r"│ (\S{1,300}\.py):(\d{1,9}) in (\S{1,200})")
_WORKER = re.compile(r"in DataLoader worker process (\d{1,6})")
_SPAWNED = re.compile(r"-- Process (\d{1,6}) terminated")
_NAMED_RANK = re.compile(r"(?:\[Rank |\bRank |^ +rank +: |local_rank: |process rank )(\d{1,6})\b")
_DRAWING = re.compile(r"\d%\||it/s|s/it")

_MOST_FRAMES = 200
_MOST_BODY_LINES = 12
_MOST_WRITERS = 512

_Kind = Literal["exception", "line", "warning"]


@dataclass(kw_only=True)
class Event:
    kind: _Kind
    number: int
    """The line in the log."""
    ordinary_before: int
    """How many ordinary lines the log has up to here."""
    text: str
    body: list[str] = field(default_factory=list)
    stack: list[Frame] = field(default_factory=list)
    rank: int | None = None
    worker: int | None = None
    """The loader worker that raised it."""
    previous: str = ""
    """The last ordinary line before it."""


@dataclass
class _Writer:
    """Where one process's output has got to."""

    stack: deque[Frame] = field(default_factory=lambda: deque(maxlen=_MOST_FRAMES))
    outer: list[Frame] = field(default_factory=list)
    """The frames of an exception that re-raises the one being read."""
    in_traceback: bool = False
    margin: int = 0
    """The width of an unknown prefix, learned from the traceback's first line."""
    open_event: Event | None = None
    worker: int | None = None
    spawned_rank: int | None = None


class EventParser:
    """Feed it lines, and take events from `finished`."""

    def __init__(self) -> None:
        self.finished: list[Event] = []
        self.number = 0
        self.quiet = 0
        self.last_ordinary = ""
        self.rank: int | None = None
        """The rank of lines that name none."""
        self.open_traceback: tuple[int, int] | None = None
        """The line of a traceback that no exception has followed, and the ordinary lines before."""
        self._writers: dict[str, _Writer] = {}

    def feed(self, line: str) -> None:
        self.number += 1
        for each in unfolded(line):
            text, rank, key = clean(each)
            if text:
                self._read(self._writer(key), text, rank)

    def _writer(self, key: str) -> _Writer:
        if (writer := self._writers.get(key)) is None:
            if len(self._writers) >= _MOST_WRITERS:
                self._close(self._writers.pop(next(iter(self._writers))))
            writer = self._writers[key] = _Writer()
        return writer

    def flush(self) -> None:
        for writer in self._writers.values():
            self._close(writer)
        self._writers.clear()

    @property
    def is_mid_traceback(self) -> bool:
        return any(writer.in_traceback for writer in self._writers.values())

    def _read(self, writer: _Writer, text: str, rank: int | None) -> None:
        if "Traceback" in text and (header := _HEADER.search(text)):
            self._begin_traceback(writer, text[: header.start()])
        elif frame := _frame(text):
            self._add_frame(writer, frame)
        elif headline := self._headline(writer, text):
            self._open(writer, headline, rank)
        elif writer.in_traceback and self._is_source(writer, text):
            if writer.stack and not writer.stack[-1].code:
                writer.stack[-1] = writer.stack[-1]._replace(code=text[writer.margin :].strip())
        else:
            self._read_other(writer, text, rank)

    def _begin_traceback(self, writer: _Writer, before: str) -> None:
        wrapper = writer.open_event
        reraised = wrapper and (before.endswith("Original ") or writer.spawned_rank is not None)
        self._close(writer)
        writer.outer = wrapper.stack if wrapper and reraised and writer.worker is not None else []
        writer.worker = writer.worker if reraised else None
        writer.in_traceback = True
        writer.margin = 0 if _DRAWING.search(before) else len(before.removesuffix("Original "))
        writer.stack.clear()
        self.open_traceback = (self.number, self.quiet)

    def _add_frame(self, writer: _Writer, frame: Frame) -> None:
        event = writer.open_event
        if event and event.text.startswith("Fatal Python error"):
            # Faulthandler prints its stacks after the message, innermost first.
            if event.body[-1:] != ["other thread"] and len(event.stack) < _MOST_FRAMES:
                event.stack.insert(0, frame)
            return
        self._close(writer)
        writer.in_traceback = True
        writer.stack.append(frame)

    def _is_source(self, writer: _Writer, text: str) -> bool:
        indented = text.startswith("  ") or text[writer.margin :].startswith("  ")
        return (indented or text[0] in "│╭╰") and not _DRAWING.search(text)

    def _headline(self, writer: _Writer, text: str) -> str | None:
        """The exception that starts on this line, if one does."""
        if match := _NATIVE.search(text):
            return text[match.end() :] if match[0].startswith("what") else text[match.start() :]
        if _USAGE.match(text):
            return text
        may_name_one = "Error" in text or "Exception" in text or "Interrupt" in text
        typed = _EXCEPTION.search(text) if may_name_one else None
        if not writer.in_traceback:
            # NCCL's own error names follow torch's message, and belong to it.
            starts = typed and typed.start() == 0
            return text if starts and not text.startswith(("Error", "Exception", "nccl")) else None
        # Output from another process may have run into the start of the line.
        if typed:
            before = text[: typed.start()].strip()
            if before in ("", "|") or not self._is_source(writer, text):
                is_code = text.startswith("    ") and not before
                return None if is_code and writer.margin < 4 else text[typed.start() :]
        candidates = (text, text[writer.margin :])
        return next((each for each in candidates if _OTHER_EXCEPTION.match(each)), None)

    def _open(self, writer: _Writer, text: str, rank: int | None) -> None:
        self._close(writer)
        if match := _WORKER.search(text):
            writer.worker = int(match[1])
        event = writer.open_event = self._event("exception", text, rank)
        event.stack, event.worker = [*writer.outer, *writer.stack], writer.worker
        if writer.spawned_rank is not None:
            event.rank, writer.spawned_rank = writer.spawned_rank, None
        writer.in_traceback, writer.outer, self.open_traceback = False, [], None
        writer.stack.clear()

    def _read_other(self, writer: _Writer, text: str, rank: int | None) -> None:
        event = writer.open_event
        if match := _SPAWNED.search(text):
            writer.spawned_rank = int(match[1])
        if event and text.startswith(("Thread 0x", "Current thread")):
            event.body = ["other thread"] if text[0] == "T" and event.stack else []
            event.stack = event.stack if event.body else []
            return
        if event and self._continues(event, text):
            event.body.append(text.strip())
            return
        self._close(writer)
        lowered = text.lower()
        if not _NOTABLE.search(lowered):
            self.quiet += 1
            self.last_ordinary = text
            return
        warns = ("warn" in lowered and "nccl warn" not in lowered) or lowered.startswith("[w")
        self.finished.append(self._event("warning" if warns else "line", text.strip(), rank))

    def _continues(self, event: Event, text: str) -> bool:
        """Whether a line belongs to the message above it. Only its shape can tell."""
        if len(event.body) >= _MOST_BODY_LINES or _DRAWING.search(text):
            return False
        if "ChildFailedError" in event.text or text.startswith(("[", "During ", "The above ")):
            return False
        opens_below = event.text.endswith(":") and len(event.body) < 3
        known = ("nccl", "Last error", "Net :", "tensor(", "Please ", "Unsupported ", "Bootstrap")
        return (
            opens_below
            or text[0] in " \t"
            or text.startswith(known)
            or event.body[-1:] == ["Last error:"]
        )

    def _event(self, kind: _Kind, text: str, rank: int | None) -> Event:
        if rank is None and "ank" in text and (match := _NAMED_RANK.search(text)):
            rank = int(match[1])
        return Event(
            kind=kind,
            number=self.number,
            ordinary_before=self.quiet,
            text=text,
            rank=self.rank if rank is None else rank,
            previous=self.last_ordinary,
        )

    def _close(self, writer: _Writer) -> None:
        if event := writer.open_event:
            event.body = [line for line in event.body if line != "other thread"]
            self.finished.append(event)
            writer.open_event = None


def _frame(text: str) -> Frame | None:
    if 'File "' in text:
        return Frame.parse(text)
    if text[0] == "│" and (match := _RICH_FRAME.match(text)):
        return Frame(match[1], int(match[2]), match[3])
    return None
