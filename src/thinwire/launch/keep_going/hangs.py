"""Judge a hang on every machine alike. Statuses travel only while some machine's ranks are idle."""

import time
from collections.abc import Sequence
from typing import Any

from thinwire.comm.recovery.roster import Roster
from thinwire.launch.config.options import Launch
from thinwire.launch.keep_going.gossip import Heard
from thinwire.launch.keep_going.session import Session
from thinwire.launch.monitoring.status import Status
from thinwire.launch.supervision.verdicts import STALE_SECONDS, FailureDetector, Verdict

_BUSY = Status(rank=-1, host="", pid=0)
"""For a machine that has sent no statuses, since its ranks are at work."""


class HangWatch:
    def __init__(self, launch: Launch, session: Session) -> None:
        self._session, self._quiet_seconds = session, launch.hang_patience / 2
        self._names: list[str] = []
        self._detector = FailureDetector(launch, self._names)
        self._roster, self._changed_at, self._shared_at = session.card.roster, 0.0, 0.0

    def decide(self, roster: Roster, own: Sequence[Status]) -> Verdict | None:
        session, now = self._session, time.monotonic()
        # Ranks may have been idle for a reason that has passed.
        present = {card.seat.id for card in (session.card, *session.cards.values())}
        if roster != self._roster or not all(seat.id in present for seat in roster.seats):
            self._roster, self._changed_at = roster, now
        if now - self._changed_at <= self._quiet_seconds:
            return None
        self._names[:] = [seat.name for seat in roster.seats]
        heard = {
            n: each for n, s in enumerate(roster.seats) if (each := session.heard.get(s.machine))
        }
        idle = min((each.idle for each in own if each.exit_code is None), default=0)
        is_idle = idle >= self._quiet_seconds
        self._share(own if is_idle else [], is_asked=any(map(_rows_of, heard.values())))
        silences, statuses = {}, list(own)
        for number, each in heard.items():
            if each.news["card"]["ending"]:
                continue
            if is_idle and now - each.at > 2 * STALE_SECONDS:
                silences[number] = min(now - each.at, idle)
            else:
                statuses += [*map(Status.from_data, _rows_of(each))] or [_BUSY]
        verdict = self._detector.decide(statuses, silences)
        blamed = verdict.diagnosis.rank if verdict and verdict.diagnosis else None
        is_elsewhere = blamed is not None and blamed not in {status.rank for status in own}
        # Only that machine need go.
        return None if verdict and verdict.kind == "failure" and is_elsewhere else verdict

    def _share(self, statuses: Sequence[Status], *, is_asked: bool) -> None:
        """A busy machine answers with none, so that it can be told from one that is paused."""
        if not (statuses or is_asked):
            self._session.details.pop("statuses", None)
        elif (now := time.monotonic()) - self._shared_at > 1:
            self._shared_at = now
            self._session.details["statuses"] = [now, [each.to_data() for each in statuses]]


def _rows_of(heard: Heard) -> list[Any]:
    return heard.news.get("statuses", [0, []])[1]
