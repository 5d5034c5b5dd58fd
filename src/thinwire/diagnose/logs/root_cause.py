"""Rank a log's clues, and put the root cause above its symptoms."""

import dataclasses
import re

from thinwire.diagnose.advice import advice_on_missing, with_compat_advice
from thinwire.diagnose.causes import CAUSES, NO_FAILURE, NO_KNOWN_CAUSE, Strength
from thinwire.diagnose.finding import Diagnosis, Finding, Severity, name_ranks, note
from thinwire.diagnose.frames import describe_stack
from thinwire.diagnose.logs.clues import Clue, has_recovered
from thinwire.diagnose.logs.scan import SURVIVED, Scan
from thinwire.diagnose.secrets import shortened

_SURVIVED_A_WARNING = 20
_MOST_OTHER_FINDINGS = 2
_WIDTH = 300

_MISSING = re.compile(r"No module named '?([\w.]{1,200})")
_COLLECTIVE = re.compile(r"SeqNum=(\d{1,18}), OpType=(\w{1,40})(?:, NumelIn=(\d{1,18}))?")
_SLOW_WORK = re.compile(
    r"scanning|tokeniz|map\b|download|preprocess|caching|building|loading|saving|evaluat|valid"
    r"|generat|upload|extract|compil|(?<!100)%\|",
    re.IGNORECASE,
)


def diagnose(scan: Scan) -> Diagnosis:
    root = root_clue(scan)
    fix = "also explain its start or its end alone"
    notes = [note(NO_KNOWN_CAUSE, [], headline=remark, fix=fix) for remark in scan.remarks]
    if root is None:
        survived = [finding_for(clue, "note") for clue in _other_causes(scan, None)]
        seen = f"{scan.lines:,} lines, and no error that ended the job"
        return Diagnosis.of([note(NO_FAILURE, [seen]), *survived, *notes])
    first = finding_for(root, "warning" if root.event.kind == "warning" else "error")
    rank = root.event.rank if root.cause not in ("peer-rank-died", "slow-rank-timeout") else None
    victims = {c.event.rank for c in scan.clues if c.cause == "peer-rank-died"} - {root.event.rank}
    if named := [victim for victim in victims if victim is not None]:
        line = f"{name_ranks(named)} {'also' if rank is None else 'then'} lost a connection"
        first = dataclasses.replace(first, evidence=(*first.evidence, line))
    first = with_later_error(first, root, scan)
    others = [finding_for(clue, "warning") for clue in _other_causes(scan, root)]
    return Diagnosis.of([first, *others, *notes], rank)


def root_clue(scan: Scan) -> Clue | None:
    clues = [clue for clue in scan.clues if not has_recovered(clue, scan.quiet, scan.last_ordinary)]
    failures = [clue for clue in clues if clue.event.kind != "warning"]
    if failures and scan.quiet - failures[-1].event.ordinary_before > SURVIVED:
        return None
    if not failures:
        clues = [c for c in clues if scan.quiet - c.event.ordinary_before <= _SURVIVED_A_WARNING]
        clues = [clue for clue in clues if clue.strength >= Strength.HINT]
    serious = [clue for clue in failures if clue.strength >= Strength.HINT]
    since = serious[-1].event.ordinary_before - SURVIVED if serious else 0
    recent = [clue for clue in clues if clue.event.ordinary_before >= since]
    if not recent:
        return None
    root = max(recent, key=_weight)  # Of equals, the first.
    for _ in CAUSES:
        deeper = [c for c in clues if c.strength == Strength.SIGN and _explains(c, root)]
        if not deeper:
            break
        root = max(deeper, key=_weight)
    return _reconsider_timeout(root, scan) if root.cause == "slow-rank-timeout" else root


def finding_for(clue: Clue, severity: Severity, *, where: str | None = None) -> Finding:
    event, title = clue.event, CAUSES[clue.cause].title
    who = "" if event.rank is None else f"rank {event.rank}"
    if event.worker is not None:
        who = f"loader worker {event.worker}{' of ' * bool(who)}{who}"
    place = ", ".join(filter(None, [who, f"line {event.number:,}" if where is None else where]))
    message = [shortened(line, _WIDTH) for line in (event.text, *event.body[:3])]
    stack = [shortened(line, _WIDTH) for line in describe_stack(event.stack)]
    evidence = [f"{place}:", *(f"  {line}" for line in message), *(["at", *stack] if stack else [])]
    fix = None
    if clue.cause == "missing-module" and (match := _MISSING.search(event.text)):
        title, fix = f"the module {match[1]} is missing", advice_on_missing(match[1])
    elif clue.cause == "collective-mismatch" and event.text.startswith("thinwire.errors."):
        fix = "make the same Horovod calls on every rank, with the same names, shapes and dtypes"
    elif clue.cause == NO_KNOWN_CAUSE and event.text.startswith("thinwire.errors."):
        title, fix = "thinwire stopped with an error", "do as its message says"
    elif clue.cause == NO_KNOWN_CAUSE and clue.strength == Strength.ECHO:
        title = "a process failed, but its own error is not here"
        fix = "run it under `thinwire run`, which shows how each rank and loader worker ended"
    finding = Finding.of(clue.cause, evidence, severity=severity, headline=title, fix=fix)
    return with_compat_advice(finding, (f"{frame.path} {frame.code}" for frame in event.stack))


def with_later_error(finding: Finding, root: Clue, scan: Scan) -> Finding:
    """Add the error that the root one led to, where the same rank raised another."""
    later = [
        clue.event.text
        for clue in scan.clues
        if clue.event.kind == "exception" and clue.strength >= Strength.UNEXPLAINED
        if clue.event.rank == root.event.rank and clue.event.number > root.event.number
    ]
    if not later or later[-1] == root.event.text:
        return finding
    sequel = ("then", f"  {shortened(later[-1], _WIDTH)}")
    return dataclasses.replace(finding, evidence=(*finding.evidence, *sequel))


def _weight(clue: Clue) -> tuple[float, bool]:
    # A warning names the cause only when no error does better than a guess.
    capped = min(clue.strength - 0.5, Strength.HINT + 0.5)
    return (capped if clue.event.kind == "warning" else clue.strength), bool(clue.event.stack)


def _explains(clue: Clue, effect: Clue) -> bool:
    # A warning can uncover what lies behind an error, but only of the kinds that mask as others.
    masks = ("driver-too-old", "numpy-abi-mismatch", "shm-exhausted", "too-many-open-files")
    if clue.event.kind == "warning" and clue.cause not in masks:
        return False
    return effect.cause in CAUSES[clue.cause].explains


def _other_causes(scan: Scan, root: Clue | None) -> list[Clue]:
    """Faults beside the root cause, which the user would meet next."""
    seen = {root.cause, *CAUSES[root.cause].explains} if root else set()
    others = {c.cause: c for c in reversed(scan.clues) if c.strength == Strength.SIGN}
    return [clue for cause, clue in others.items() if cause not in seen][:_MOST_OTHER_FINDINGS]


def _reconsider_timeout(root: Clue, scan: Scan) -> Clue:
    """A timeout alone cannot tell a slow rank from one that ran other collectives."""
    waits = [clue.event for clue in scan.clues if clue.cause == root.cause]
    collectives = {match.groups() for event in waits if (match := _COLLECTIVE.search(event.text))}
    ranks = {event.rank for event in waits}
    working = scan.quiet > waits[0].ordinary_before and _SLOW_WORK.search(scan.last_ordinary)
    if len(collectives) > 1:
        cause = "collective-mismatch"
    elif working or 0 not in ranks or "monitoredBarrier" in root.event.text:
        cause = root.cause  # Work that only one rank does is nearly always rank 0's.
    elif len(ranks) > 1 and {number for number, *_ in collectives} == {"1"}:
        cause = "network-misconfigured"  # All entered the first collective, and nothing moved.
    else:
        cause = "collective-mismatch"
    return dataclasses.replace(root, cause=cause)
