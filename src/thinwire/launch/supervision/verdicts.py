"""Decide when a job has ended, crashed or hung."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from thinwire.diagnose.finding import Diagnosis, name_ranks
from thinwire.launch.config.options import Launch
from thinwire.launch.monitoring.exit_cause import PREEMPTED, TIMED_OUT
from thinwire.launch.monitoring.status import Status
from thinwire.launch.supervision import blame, silent_machines
from thinwire.launch.supervision.waits import deadlocks, leaving
from thinwire.launch.supervision.waits.links import Network

STALE_SECONDS = 3.0
"""A launcher that is silent for this long may be paused, so its statuses no longer count."""
_SETTLE_SECONDS = 0.5
"""After a rank's own error, for an earlier one elsewhere to be heard of."""
_SEARCH_SECONDS = 4.0
"""After a lost connection, for the rank that caused it to be heard of."""
_MEETING_SECONDS = 3.0
"""For ranks to find each other, once all have come."""
_LEAVING_SECONDS = 10.0
"""For a rank that leaves, and those that wait for it, to show that they do not merely pause."""
_RELEASE_SECONDS = 3.0
"""After a rank's end, for the heartbeats of those that waited for it to show that they go on."""
_STANDSTILL_SECONDS = 2.0
_TIMEOUT_SECONDS = 15.0
"""From the end of a standstill to the death of a rank whose collective has timed out."""


@dataclass(frozen=True)
class Verdict:
    kind: Literal["success", "failure", "hang", "recovery", "regroup", "loss", "restart"]
    diagnosis: Diagnosis | None = None
    exit_status: int = 1
    is_from_outside: bool = False
    """Whether the job was asked to stop. Its ranks are healthy then, and may want to save."""
    lost: Sequence[int] = ()
    """The nodes whose loss this is."""

    @property
    def is_final(self) -> bool:
        return self.kind not in ("hang", "recovery")

    def to_data(self) -> list[Any]:
        diagnosis = self.diagnosis and self.diagnosis.to_json()
        return [self.kind, diagnosis, self.exit_status, self.is_from_outside, self.lost]

    @staticmethod
    def from_data(data: Sequence[Any]) -> "Verdict":
        return Verdict(data[0], data[1] and Diagnosis.from_json(data[1]), *data[2:])


class FailureDetector:
    def __init__(self, launch: Launch, node_names: Sequence[str]) -> None:
        self._launch, self._names = launch, node_names
        self._crashed_at: float | None = None
        self._hang: Verdict | None = None
        self._ended: set[int | None] = set()
        self._ended_at = -math.inf
        self._standstill: tuple[float, Sequence[Status]] = -math.inf, ()
        """The latest. A timeout aborts collectives, and so hides who was waiting for what."""

    def decide(self, statuses: Sequence[Status], silences: Mapping[int, float]) -> Verdict | None:
        """`silences` has the seconds since each node that is not yet done was heard from."""
        stale = {node: seconds for node, seconds in silences.items() if seconds > STALE_SECONDS}
        running = [status for status in statuses if status.exit_code is None]
        is_stuck = all(status.idle >= self._launch.hang_patience for status in running)
        if any(each.failure and (is_stuck or not each.may_be_handled) for each in statuses):
            return self._on_crash(statuses, stale)
        if not running and not silences:
            return Verdict("success", exit_status=0)
        if not running and not stale:
            return self._hang
        if self._is_just_after_an_end(statuses):
            return self._hang
        idle = min([*(status.idle for status in running), *stale.values()])
        is_known = all(seconds <= 1 for seconds in silences.values())
        if is_known and idle >= _MEETING_SECONDS and deadlocks.wait_in_vain(statuses):
            return Verdict("failure", self._on_hang(statuses))
        if not stale and idle >= _STANDSTILL_SECONDS:
            self._standstill = time.monotonic(), statuses
        is_lasting = is_known and idle >= min(_LEAVING_SECONDS, self._launch.hang_patience)
        if is_lasting and (leaver := leaving.has_left_the_others(statuses)):
            diagnosis = leaving.blame_leaver(leaver, statuses)
            return Verdict("failure", diagnosis, leaver.asked_status or 1)
        is_examined = all(status.examined for status in running)
        # Wait until it is known whether the statuses of a quiet node still count.
        is_in_doubt = any(1 < each <= STALE_SECONDS for each in silences.values())
        if idle < self._launch.hang_patience:
            self._hang = self._hang and Verdict("recovery")
        if idle < self._launch.hang_patience or not is_examined or is_in_doubt:
            return self._hang
        ends = idle >= (self._launch.hang_timeout or math.inf)
        if ends or not self._hang or self._hang.kind != "hang":
            diagnosis = self._on_silence(statuses, stale) if stale else self._on_hang(statuses)
            self._hang = Verdict("failure" if ends else "hang", diagnosis)
        return self._hang

    def _is_just_after_an_end(self, statuses: Sequence[Status]) -> bool:
        ended = {status.number for status in statuses if status.exit_code is not None}
        if ended - self._ended:
            self._ended_at = time.monotonic()
        self._ended = ended
        return time.monotonic() - self._ended_at < min(_RELEASE_SECONDS, self._launch.hang_patience)

    def _on_hang(self, statuses: Sequence[Status]) -> Diagnosis:
        is_tunnelled = len(self._names) > 1 and not self._launch.is_unencrypted
        return deadlocks.diagnose_hang(statuses, Network(len(self._names), is_tunnelled))

    def _on_crash(self, statuses: Sequence[Status], stale: Mapping[int, float]) -> Verdict | None:
        self._crashed_at = self._crashed_at or time.monotonic()
        is_alone, culprit = len(self._names) == 1, blame.first_to_fail(statuses)
        patience = _SETTLE_SECONDS * (1 if is_alone else 2) if culprit else _SEARCH_SECONDS
        all_ended = is_alone and all(status.exit_code is not None for status in statuses)
        if not all_ended and time.monotonic() - self._crashed_at < patience:
            return None
        if stale and not culprit:
            return Verdict("failure", self._on_silence(statuses, stale))
        diagnosis, source = blame.diagnose_crash(statuses)
        code = source.exit_code or source.asked_status or 1
        if not culprit and (diagnosis.rank == source.rank or diagnosis.cause == "rank-stalled"):
            diagnosis = self._on_timeout(statuses) or diagnosis
        is_preempted = diagnosis.cause == PREEMPTED
        return Verdict("failure", diagnosis, code if code > 0 else 128 - code, is_preempted)

    def _on_timeout(self, statuses: Sequence[Status]) -> Diagnosis | None:
        """The hang that torch's own limit has ended, if it was seen."""
        seen_at, standstill = self._standstill
        ranks = {
            each.rank for each in statuses if each.failure and each.failure.finding.id == TIMED_OUT
        }
        is_recent = (self._crashed_at or 0) - seen_at < _TIMEOUT_SECONDS
        if not (is_recent and any(each.waits_in for each in standstill if each.rank in ranks)):
            return None
        hang = self._on_hang(standstill)
        finding = hang.findings[0]
        seen = (*finding.evidence, "", f"torch's timeout then ended {name_ranks(ranks)}")
        fix = finding.fix.replace("--hang-timeout", "`init_process_group(timeout=...)`")
        return Diagnosis.of([replace(finding, evidence=seen, fix=fix)], hang.rank)

    def _on_silence(self, statuses: Sequence[Status], stale: Mapping[int, float]) -> Diagnosis:
        names = {node: self._names[node] for node in stale}
        return silent_machines.diagnose_pause(statuses, names, max(stale.values()))
