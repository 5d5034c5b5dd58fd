"""What every check, log rule and supervisor reports."""

import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from thinwire.diagnose.causes import CAUSES, NO_FAILURE
from thinwire.diagnose.secrets import redact
from thinwire.errors import ThinwireError

Severity = Literal["error", "warning", "note"]

_SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")
_INFERENCE = "\nlikely cause: "


@dataclass(frozen=True, kw_only=True)
class Finding:
    id: str
    severity: Severity
    headline: str
    evidence: tuple[str, ...]
    """What was seen, a line each."""
    inference: str
    """What probably explains it. Empty where the evidence leaves no doubt, or gives no clue."""
    fix: str

    @staticmethod
    def of(
        cause: str,
        evidence: Iterable[str],
        *,
        severity: Severity = "error",
        headline: str | None = None,
        inference: str | None = None,
        fix: str | None = None,
    ) -> "Finding":
        """Wording that is left out comes from the cause's entry."""
        entry = CAUSES[cause]
        return Finding(
            id=cause,
            severity=severity,
            headline=redact(headline or entry.title),
            evidence=tuple(map(redact, evidence)),
            inference=redact(entry.likely if inference is None else inference),
            fix=redact(fix or entry.fix),
        )

    def to_data(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "severity": self.severity,
            "summary": self.headline + (_INFERENCE + self.inference if self.inference else ""),
            "evidence": list(self.evidence),
            "fix": self.fix,
        }

    @staticmethod
    def from_data(data: Mapping[str, Any]) -> "Finding":
        headline, _, inference = str(data["summary"]).partition(_INFERENCE)
        return Finding(
            id=str(data["id"]),
            severity=_SEVERITIES[_SEVERITIES.index(data["severity"])],
            headline=headline,
            evidence=tuple(map(str, data["evidence"])),
            inference=inference,
            fix=str(data["fix"]),
        )


warning = functools.partial(Finding.of, severity="warning")
note = functools.partial(Finding.of, severity="note")


@dataclass(frozen=True)
class Diagnosis:
    cause: str
    """The root cause: the first finding's id, or `no-failure`."""
    rank: int | None
    findings: Sequence[Finding]

    @staticmethod
    def of(findings: Iterable[Finding], rank: int | None = None) -> "Diagnosis":
        """Within a severity, the root cause must come first."""
        ordered = sorted(findings, key=lambda finding: _SEVERITIES.index(finding.severity))
        problem = bool(ordered) and ordered[0].severity != "note"
        return Diagnosis(ordered[0].id if problem else NO_FAILURE, rank, ordered)

    def to_json(self) -> str:
        findings = [finding.to_data() for finding in self.findings]
        return json.dumps({"cause": self.cause, "rank": self.rank, "findings": findings}, indent=2)

    @staticmethod
    def from_json(text: str | bytes) -> "Diagnosis":
        data = json.loads(text)
        rank = None if data["rank"] is None else int(data["rank"])
        return Diagnosis(str(data["cause"]), rank, list(map(Finding.from_data, data["findings"])))


class Diagnosed(ThinwireError):
    """A failure that comes with its finding."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding.headline)
        self.diagnosis = Diagnosis.of([finding])


def name_ranks(ranks: Iterable[int], noun: str = "rank") -> str:
    """As in "rank 2" or "ranks 0, 1, 4-7"."""
    runs: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return f"{noun}{'s' * (sum(map(len, runs)) != 1)} {', '.join(parts)}"
