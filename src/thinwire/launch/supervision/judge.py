"""Decide when a job has ended, crashed or hung."""

import math
import time
from collections.abc import Mapping, Sequence

from thinwire.diagnose.finding import Diagnosis
from thinwire.launch.options import Launch
from thinwire.launch.supervision import blame
from thinwire.launch.supervision.autopsy import PREEMPTED
from thinwire.launch.supervision.board import LOST_SECONDS, Ruling
from thinwire.launch.supervision.status import Status

_SETTLE_SECONDS = 0.5
"""After a rank's own error, for an earlier one elsewhere to be heard of."""
_SEARCH_SECONDS = 4.0
"""After a lost connection, for the rank that caused it to be heard of."""


class Judge:
    def __init__(self, launch: Launch, node_names: Sequence[str]) -> None:
        self._launch, self._names = launch, node_names
        self._crashed_at: float | None = None
        self._hang: Ruling | None = None

    @staticmethod
    def is_lost(silence: float) -> bool:
        return silence > LOST_SECONDS

    def rule(self, statuses: Sequence[Status], silences: Mapping[int, float]) -> Ruling | None:
        """`silences` has the seconds since each node that is not yet done was heard from."""
        lost = {node: seconds for node, seconds in silences.items() if self.is_lost(seconds)}
        if any(status.casualty for status in statuses):
            return self._rule_on_crash(statuses, lost, alone=len(self._names) == 1)
        running = [status for status in statuses if status.exit_code is None]
        if not running and not silences:
            return Ruling("success", exit_status=0)
        if not running and not lost:
            return self._hang
        idle = min([*(status.idle for status in running), *lost.values()])
        is_examined = all(status.examined for status in running)
        # A node that may be lost has stale statuses, so wait until it is known either way.
        if (
            idle < self._launch.patience
            or not is_examined
            or any(1 < each <= LOST_SECONDS for each in silences.values())
        ):
            self._hang = (
                self._hang
                if idle >= self._launch.patience or not self._hang
                else Ruling("recovery")
            )
            return self._hang
        ends = idle >= (self._launch.hang_timeout or math.inf) or not running
        if ends or not self._hang or self._hang.kind != "hang":
            diagnosis = self._on_silence(statuses, lost) if lost else blame.diagnose_hang(statuses)
            self._hang = Ruling("failure" if ends else "hang", diagnosis)
        return self._hang

    def _rule_on_crash(
        self, statuses: Sequence[Status], lost: Mapping[int, float], *, alone: bool
    ) -> Ruling | None:
        self._crashed_at = self._crashed_at or time.monotonic()
        waited, culprit = time.monotonic() - self._crashed_at, blame.first_to_fail(statuses)
        all_ended = alone and all(status.exit_code is not None for status in statuses)
        if not all_ended and waited < (
            (_SETTLE_SECONDS if alone else 2 * _SETTLE_SECONDS) if culprit else _SEARCH_SECONDS
        ):
            return None
        if lost and not culprit:
            return Ruling("failure", self._on_silence(statuses, lost))
        diagnosis, source = blame.diagnose_crash(statuses)
        code = source.exit_code or 1
        return Ruling(
            "failure", diagnosis, code if code > 0 else 128 - code, diagnosis.cause == PREEMPTED
        )

    def _on_silence(self, statuses: Sequence[Status], lost: Mapping[int, float]) -> Diagnosis:
        seconds = max(lost.values())
        seen = (
            "has closed its connection"
            if seconds == math.inf
            else f"has been silent for {seconds:.0f} s"
        )
        return blame.diagnose_silence(statuses, {node: self._names[node] for node in lost}, seen)
