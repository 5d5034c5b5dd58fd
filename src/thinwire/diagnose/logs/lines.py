"""One line of a log, without the colours and prefixes that terminals and schedulers add."""

import re

LONGEST = 4000

_ESCAPES = re.compile(
    r"(?:\x1b|\\u001b|#033)\[[0-9;?]{0,30}[A-Za-z]|\x1b\][^\x07\x1b]{0,300}(?:\x07|\x1b\\)"
)
_DATE = r"(?:\d{4}[-/]\d\d[-/]\d\d[T _]|[A-Z][a-z]{2} [ \d]\d )"
_TIME = r"\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z| UTC|[+-]\d\d:?\d\d)?"
_PREFIX = re.compile(
    "|".join(
        [
            r"\[(?:rank|default|trainer) ?(?P<torch>\d{1,6})\]: ?",
            r"\[(?:\d{1,6},)?(?P<mpi>\d{1,6})\]<std(?:out|err)>:",
            r" {0,5}(?P<slurm>\d{1,6}):(?: |$)",
            rf"(?:\[{_DATE}?{_TIME}\]|{_DATE}?{_TIME})(?: std(?:out|err) [FP]| [|-]|:)?(?:[ \t]|$)",
            r"(?P<source>\[pod/[\w./-]{1,200}\]|[\w.-]{1,80}[-_]\d{1,4} {1,40}\|"
            r"|\(\w{1,60} pid=\d{1,9}[^)]{0,60}\)|[\w.-]{1,80} [\w.-]{1,60}\[\d{1,9}\]:"
            r"|[a-z][a-z.-]{0,40}\d[a-z\d.-]{0,40}:|\d{1,3}(?:\.\d{1,3}){3}:)(?: |$)",
        ]
    )
)
_MOST_PREFIXES = 6


def clean(line: str) -> tuple[str, int | None, str]:
    """The text, the rank that wrote it, and a key that is the same for all lines of one writer."""
    line = line.replace("\xa0", " ")  # As in a log copied from a web page.
    if len(line) > LONGEST:
        line = f"{line[: LONGEST // 2]} ... {line[-LONGEST // 2 :]}"
    # After a carriage return, a progress bar is overwritten by whatever comes next.
    drawn = [part for part in _ESCAPES.sub("", line).split("\r") if part.strip()] or [""]
    text, rank, writer = _strip_prefixes(drawn[0])
    if len(drawn) > 1:
        text, later_rank, later_writer = _strip_prefixes(drawn[-1])
        rank, writer = rank if later_rank is None else later_rank, writer + later_writer
    return text.rstrip(), rank, writer


def _strip_prefixes(text: str) -> tuple[str, int | None, str]:
    rank, writer = None, ""
    for _ in range(_MOST_PREFIXES):
        if not (match := _PREFIX.match(text)):
            break
        text = text[match.end() :]
        if match.lastgroup:
            writer += f"{match[match.lastgroup]}/"
        if match.lastgroup in ("torch", "mpi", "slurm"):
            rank = int(match[match.lastgroup])  # The innermost prefix knows best.
    return text, rank, writer
