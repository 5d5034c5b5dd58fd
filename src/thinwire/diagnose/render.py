"""The one way that findings are shown."""

import textwrap

from thinwire.diagnose.finding import Diagnosis, Finding
from thinwire.terminal import plain, tinted

_WIDTH = 100


def render(diagnosis: Diagnosis, *, colour: bool = False) -> str:
    return "\n\n".join(_render(finding, colour) for finding in diagnosis.findings)


def _render(finding: Finding, colour: bool) -> str:
    label = plain(f"{finding.severity}[{finding.id}]:")
    lines = [f"{tinted(label, finding.severity) if colour else label} {plain(finding.headline)}"]
    if finding.evidence:
        lines += ["", *(f"  {plain(line)}".rstrip() for line in finding.evidence), ""]
    if finding.inference:
        lines += _wrapped("likely cause: ", finding.inference)
    return "\n".join(lines + _wrapped("try: ", finding.fix))


def _wrapped(label: str, text: str) -> list[str]:
    """Wrap prose under its label. An indented line is a command, and stays whole for pasting."""
    margin, lines = " " * 5, []
    for number, line in enumerate(plain(text).splitlines()):
        if line.startswith(" "):
            lines.append(margin + line)
            continue
        lines += textwrap.wrap(
            line,
            _WIDTH,
            initial_indent=margin if number else label,
            subsequent_indent=margin,
            break_long_words=False,
            break_on_hyphens=False,
        )
    return lines
