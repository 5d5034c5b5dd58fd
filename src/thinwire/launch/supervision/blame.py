"""From every rank's status to one diagnosis: who failed first, or who waits for whom."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from thinwire.diagnose.causes import Strength
from thinwire.diagnose.finding import Diagnosis, Finding, name_ranks
from thinwire.diagnose.frames import describe_stack, is_importing, own_frames
from thinwire.launch.supervision.autopsy import PREEMPTED
from thinwire.launch.supervision.status import Casualty, Status

_MOST_GROUPS = 6
_EFFECTS = ("peer-rank-died", "slow-rank-timeout", "rendezvous-timeout")
_STALLED_AFTER = 2
"""Seconds without work that make a rank stalled, and not just slow, when a collective times out."""


def first_to_fail(statuses: Sequence[Status]) -> Status | None:
    """A rank with an error of its own, if there is one. Lost connections only follow from those."""
    own = [each for each in statuses if each.casualty and not _is_an_effect(each.casualty)]
    return min(own, key=lambda each: each.casualty.time if each.casualty else 0, default=None)


def diagnose_crash(statuses: Sequence[Status]) -> tuple[Diagnosis, Status]:
    """The diagnosis, and the rank whose exit status the job takes."""
    dead = [each for each in statuses if each.casualty]
    first = first_to_fail(statuses) or min(
        dead, key=lambda each: each.casualty.time if each.casualty else 0
    )
    assert first.casualty
    finding, rest = first.casualty.finding, [each for each in statuses if each is not first]
    if finding.id == PREEMPTED:
        return Diagnosis.of([finding]), first
    bystanders = [
        each for each in rest if not each.casualty and (each.has_finished or not each.waits_in)
    ]
    if _is_an_effect(first.casualty) and (unwinding := _blame_unwinding(rest)):
        return unwinding, first
    if _is_an_effect(first.casualty) and bystanders:
        return _blame_bystander(first, bystanders, statuses), first

    def fate(status: Status) -> str:
        if not status.casualty:
            return "finished" if status.exit_code == 0 else "stopped by thinwire"
        if _is_an_effect(status.casualty):
            return "lost a peer, and failed in turn"
        theirs = status.casualty.finding
        return (
            "failed the same way" if theirs.id == finding.id else f"also failed: {theirs.headline}"
        )

    fates = "; ".join(f"{name_ranks(ranks)} {what}" for what, ranks in _grouped(rest, fate))
    evidence = (*finding.evidence, *(["", fates] if fates else []))
    return Diagnosis.of([dataclasses.replace(finding, evidence=evidence)], first.rank), first


def diagnose_hang(statuses: Sequence[Status]) -> Diagnosis:
    seconds = min(each.idle for each in statuses if each.exit_code is None)
    running = [each for each in statuses if not each.has_finished] or [
        each for each in statuses if each.exit_code is None
    ]
    if stuck := [each for each in running if not each.waits_in]:
        # Of several, the one that has done least is the one that the others wait for.
        return _blame_stall(min(stuck, key=lambda each: (each.collectives, -each.idle)), statuses)
    table = _who_waits(statuses)
    finished = [each for each in statuses if each.has_finished]
    places = _grouped(running, _describe_wait)
    if len(places) > 1 and (unwinding := _blame_unwinding(running)):
        return unwinding
    if finished or len(places) > 1:
        odd = (
            finished[0].rank
            if finished
            else min(reversed(places), key=lambda place: len(place[1]))[1][0]
        )
        is_clear = bool(finished) or len({len(ranks) for _, ranks in places}) > 1
        headline = f"ranks have waited for each other for {seconds:.0f} s, in different places"
        return Diagnosis.of(
            [Finding.of("collective-mismatch", table, headline=headline)], odd if is_clear else None
        )
    if not running[0].pending and running[0].waits_in in ("init_process_group", "new_group"):
        inference = (
            "the script sets its own address, port, rank or world size, and they do not fit this "
            "job"
        )
        fix = (
            "call `init_process_group(backend)` with nothing else, and do not set MASTER_ADDR or "
            "MASTER_PORT"
        )
        return Diagnosis.of([Finding.of("rendezvous-timeout", table, inference=inference, fix=fix)])
    is_local = len({each.host for each in statuses}) == 1 and not running[0].pending
    headline = f"all ranks have waited in the same place for {seconds:.0f} s, and no data moves"
    return Diagnosis.of(
        [
            Finding.of(
                "collective-mismatch" if is_local else "network-misconfigured",
                table,
                headline=headline,
            )
        ]
    )


def diagnose_silence(statuses: Sequence[Status], silent: dict[int, str], seen: str) -> Diagnosis:
    """`silent` names each lost node, by its number."""
    lost = [f"node {number} ({name}) {seen}" for number, name in silent.items()]
    headline = f"contact with {name_ranks(silent, 'node')} is lost"
    return Diagnosis.of(
        [Finding.of("node-unreachable", [*lost, *_who_waits(statuses)], headline=headline)]
    )


def _is_an_effect(casualty: Casualty) -> bool:
    return casualty.finding.id in _EFFECTS or casualty.strength < Strength.HINT


def _blame_unwinding(statuses: Sequence[Status]) -> Diagnosis | None:
    """A rank that left the others' collectives because it raised, and has yet to exit."""
    for status in statuses:
        if status.unwinding and not _is_an_effect(status.unwinding):
            finding = status.unwinding.finding
            seen = ("", "it is still handling that, at", *describe_stack(status.stack))
            extended = dataclasses.replace(finding, evidence=(*finding.evidence, *seen))
            return Diagnosis.of([extended], status.rank)
    return None


def _blame_bystander(
    victim: Status, bystanders: Sequence[Status], statuses: Sequence[Status]
) -> Diagnosis:
    """A rank timed out or lost a peer, and no rank has an error of its own."""
    assert victim.casualty
    seen = victim.casualty.finding.evidence
    if finished := [each for each in bystanders if each.has_finished]:
        names = name_ranks(each.rank for each in finished)
        headline = f"{names} finished while rank {victim.rank} was still in a collective"
        return Diagnosis.of(
            [Finding.of("collective-mismatch", seen, headline=headline)], finished[0].rank
        )
    late = min(bystanders, key=lambda each: (each.collectives, -each.idle))
    if victim.casualty.finding.id == "peer-rank-died":
        alive = [
            "",
            f"rank {late.rank} is alive and in no collective, at",
            *describe_stack(late.stack),
        ]
        inference = "it closed its process group while others still used it, or the link broke"
        fix = "call destroy_process_group() only when every rank is done, and check the network"
        return Diagnosis.of(
            [Finding.of("peer-rank-died", [*seen, *alive], inference=inference, fix=fix)]
        )
    if late.idle >= _STALLED_AFTER:
        return _blame_stall(late, statuses)
    working = ["", f"rank {late.rank} was still working, at", *describe_stack(late.stack)]
    return Diagnosis.of([Finding.of("slow-rank-timeout", [*seen, *working])], late.rank)


def _blame_stall(stuck: Status, statuses: Sequence[Status]) -> Diagnosis:
    lines = [*_who_waits(statuses), "", f"rank {stuck.rank} ({stuck.host}, pid {stuck.pid}) is at"]
    lines += describe_stack(stuck.stack) or ["  an unknown place: it gave no Python stack"]
    lines += [stuck.condition] if stuck.condition else []
    if stuck.unwinding:
        lines += ["it is handling an exception:", *stuck.unwinding.finding.evidence[1:2]]
    for helper in stuck.helpers:
        reading = [f"  with {helper.open_file} open"] if helper.open_file else []
        lines += [f"its {helper.name} is at", *describe_stack(helper.stack), *reading]
    cause = (
        "import-hang"
        if is_importing(stuck.stack) and not stuck.collectives and not stuck.helpers
        else "rank-stalled"
    )
    headline = f"rank {stuck.rank} has made no progress for {stuck.idle:.0f} s"
    headline += ", in an import or in starting its GPU" if cause == "import-hang" else ""
    return Diagnosis.of([Finding.of(cause, lines, headline=headline)], stuck.rank)


def _who_waits(statuses: Sequence[Status]) -> list[str]:
    numbers = [each.number for status in statuses for each in status.pending if each.group == "0"]
    describe = functools.partial(_describe_wait, awaited=max(numbers, default=math.inf))
    rows = [(name_ranks(ranks), what) for what, ranks in _grouped(statuses, describe)]
    width = max((len(names) for names, _ in rows), default=0)
    return [f"{names:<{width}}  {what}" for names, what in rows]


def _describe_wait(status: Status, awaited: float = math.inf) -> str:
    if status.casualty:
        return f"failed: {status.casualty.finding.headline}"
    if status.has_finished:
        return "reached the end of the script"
    if not status.waits_in:
        count = status.collectives
        if count >= awaited:  # Gloo counts sends too, but does not number collectives by that.
            return "is in no collective"
        if status.is_silent:
            return "is in no collective" + (f", and was last seen after #{count}" if count else "")
        return (
            f"finished #{count}, never entered #{count + 1}"
            if count
            else "has entered no collective"
        )
    is_torchs = status.pending and not status.waits_in.startswith("hvd.")
    shapes = f" ({status.pending[0].shapes})" if is_torchs and status.pending[0].shapes else ""
    line = "".join(
        f", at {frame.path.rpartition('/')[2]}:{frame.line}"
        for frame in own_frames(status.stack)[-1:]
    )
    return f"waiting in {status.waits_in}{shapes}{line}"


def _grouped(
    statuses: Iterable[Status], describe: Callable[[Status], str]
) -> list[tuple[str, list[int]]]:
    groups = defaultdict(list)
    for status in statuses:
        groups[describe(status)].append(status.rank)
    return list(groups.items())[:_MOST_GROUPS]
