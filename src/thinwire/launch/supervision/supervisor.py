"""One attempt on one machine: watch its ranks, share what is seen, and act on the verdict."""

import dataclasses
import math
import signal
import socket
import subprocess
import time
from collections.abc import Sequence

from thinwire.diagnose.doctor.machine import oom_kills
from thinwire.diagnose.finding import Diagnosis, Finding
from thinwire.launch.config.options import Launch
from thinwire.launch.monitoring.exit_cause import preemption
from thinwire.launch.monitoring.family import Family
from thinwire.launch.monitoring.rank_monitor import RankMonitor
from thinwire.launch.monitoring.status import Status
from thinwire.launch.processes.notices import notify
from thinwire.launch.processes.output import Output
from thinwire.launch.processes.rank_links import RankLinks
from thinwire.launch.processes.tree import ProcessTree
from thinwire.launch.progress.watch import Watch
from thinwire.launch.rendezvous.handler import Rendezvous
from thinwire.launch.supervision import silent_machines
from thinwire.launch.supervision.folder import RunFolder
from thinwire.launch.supervision.shutdown import LEAST_PATIENCE, Shutdown
from thinwire.launch.supervision.status_exchange import CLOSING_SECONDS, NodeReport, StatusExchange
from thinwire.launch.supervision.stop_requests import StopRequests
from thinwire.launch.supervision.verdicts import STALE_SECONDS, FailureDetector, Verdict
from thinwire.tunnel.peers import Peer

_HEARTBEATS_BETWEEN_REFRESHES = 5
_EXAMINATION_SECONDS = 3
_SILENT_SECONDS = (10, 30)
"""A start says what it waits for after a quarter of --hang-warning, within these."""


class Supervisor:
    def __init__(
        self,
        launch: Launch,
        folder: RunFolder,
        handler: Rendezvous,
        ranks: list[int],
        requests: StopRequests,
    ) -> None:
        self._requests = requests
        self._passed_on_at = -math.inf
        self._mentioned: list[int] = []
        self._launch, self._folder, self._ranks = launch, folder, ranks
        self._attempt = folder.begin_attempt(max(node.next_attempt for node in handler.nodes))
        self._heartbeat_seconds = min(launch.hang_patience / 8, 1.0)
        self.links = RankLinks(len(ranks), self._heartbeat_seconds)
        self._names = [node.name for node in handler.nodes]
        self._detector = FailureDetector(launch, self._names)
        self._memory_kills = oom_kills()
        self._observed_at = self._refreshed_at = time.monotonic()
        self.output = Output(launch, self._attempt, ranks, folder.note_failure)
        self.verdict: Verdict | None = None
        self._tunnel, self._service = handler.tunnel, f"{handler.name}/readings/{handler.starts}"
        silent = min(max(launch.hang_patience / 4, _SILENT_SECONDS[0]), _SILENT_SECONDS[1])
        self._watch = Watch(
            self.links, folder.progress, folder.warn, lambda: self._monitors, silent
        )

    def begin(self, processes: Sequence[subprocess.Popen[bytes]], exchange: StatusExchange) -> None:
        self._exchange, self._node = exchange, exchange.node
        self._tree = ProcessTree(processes, self.links.folder)
        suffix = f"-node-{self._node}" if exchange.others else ""
        self._stacks_file = self._attempt / f"stacks{suffix}.txt"
        parts = zip(self._ranks, processes, self.links.ranks, self.output.logs, strict=True)
        self._families = [Family(RankMonitor(*each, self._heartbeat_seconds)) for each in parts]
        self._statuses: list[Status] = [family.script.status for family in self._families]
        self._watch.start(self._tunnel, self._service, self._leader)

    @property
    def _monitors(self) -> list[RankMonitor]:
        return [monitor for family in self._families for monitor in family.monitors]

    def poll(self) -> bool:
        """Return whether the verdict is final."""
        self._look()
        verdict = self._decide()
        if verdict and verdict != self.verdict:
            if verdict.kind == "hang" and verdict.diagnosis:
                limit = self._launch.hang_timeout
                outlook = "--hang-timeout SECONDS would end it."
                outlook = f"It will be ended at {limit:g} s." if limit else outlook
                self._folder.report(verdict.diagnosis, f"The job goes on. {outlook}")
            elif verdict.kind == "recovery" and self.verdict and self.verdict.kind == "hang":
                notify("the job is making progress again")
            self.verdict = verdict
        # Until the ranks have been looked at, a final verdict must not read as their end.
        is_stopping = self.verdict and self.verdict.kind in ("failure", "regroup", "loss")
        self._publish(is_saving=bool(is_stopping))
        return self._exchange.own.is_final

    def end(self, *, end_leftovers: bool) -> None:
        """Stop the ranks, passing on any signal."""
        self._requests.is_deferring = True
        try:
            self._stop_ranks(end_leftovers)
        finally:
            self._tree.kill(lambda: self._requests.insists)
            self._publish()
            self.output.catch_up(finish_lines=True)
            for monitor in self._monitors:
                monitor.complete_log()
            is_good = self.verdict and self.verdict.kind == "success"
            self._watch.close(2 if is_good else 0.3)
            self.links.close()
            self._tree.close()
            self.output.close()
            self._folder.holds_unshown_output |= self.output.is_only_logged
            # A machine that missed the news would report a good job as failed.
            patience = (
                max(self._launch.hang_patience, LEAST_PATIENCE) if is_good else CLOSING_SECONDS
            )
            self._exchange.close(patience, lambda: self._requests.insists)
            self._requests.is_deferring = False

    def _leader(self) -> Peer | None:
        """The machine that judges the ranks' readings."""
        return self._tunnel.identify().hub if self._tunnel else None

    def pass_on(self, number: int) -> None:
        self._passed_on_at = time.monotonic()
        for family in self._families:
            for monitor in family.first_to_hear(number) or [family.script]:
                monitor.pass_on(number)

    def _stop_ranks(self, end_leftovers: bool) -> None:
        received = self._requests.first
        if received and not (self.verdict and self.verdict.is_final):
            self.verdict = _stopped_by(received, self._node)
        verdict = self.verdict or Verdict("failure")
        self._publish(is_saving=verdict.kind != "success")
        for family in self._families:
            family.update()
        parts = self._families, self._tree, self._exchange, self._requests, self.output
        shutdown = Shutdown(self._launch, *parts, on_loss=self._mention_silent_machines)
        if verdict.kind == "restart":  # The job has gone on without them.
            return
        if received or verdict.is_from_outside or verdict.kind == "regroup":
            is_ctrl_c = verdict.exit_status == 128 + signal.SIGINT
            shutdown.let_ranks_save(received or (signal.SIGINT if is_ctrl_c else signal.SIGTERM))
            if finding := next(filter(None, (preemption(m.link) for m in self._monitors)), None):
                self.verdict = dataclasses.replace(verdict, diagnosis=Diagnosis.of([finding]))
        elif verdict.kind != "success":
            shutdown.let_ranks_clean_up(self._passed_on_at)
            for monitor in self._monitors:
                is_blamed = verdict.diagnosis and verdict.diagnosis.rank == monitor.status.rank
                if (
                    is_blamed
                    and not monitor.status.is_parent
                    and (status := monitor.own_exit_status)
                ):
                    self.verdict = dataclasses.replace(verdict, exit_status=status)
            shutdown.stop_the_healthy()
        else:
            for family in self._families:
                family.mention_survived()
            if not end_leftovers:
                self._tree.release()

    def _mention_silent_machines(self) -> None:
        """Those that fall silent after the verdict, as during a long save."""
        known = {*self._mentioned, *(self.verdict.lost if self.verdict else ())}
        lost = self._exchange.lost.items()
        if silent := {node: each for node, each in lost if each < math.inf and node not in known}:
            self._mentioned += silent
            self._folder.report(silent_machines.diagnose_loss(silent, self._names))

    def _look(self) -> None:
        # A script comes before its ranks: by the time that it ends, it has told how they did.
        ended = [family.script for family in self._families if family.script.has_just_ended]
        for family in self._families:
            family.update()
            ended += [monitor for monitor in family.ranks if monitor.has_just_ended]
        if ended:
            self.output.catch_up()
            for monitor in ended:
                monitor.note_end(self._new_memory_kills())
        now = time.monotonic()
        if now - self._observed_at >= self._heartbeat_seconds:
            # Time for which this process was itself suspended says nothing about the ranks.
            was_suspended = now - self._observed_at > max(self._launch.monitor_interval, 1) + 10
            for monitor in self._monitors:
                monitor.observe(afresh=was_suspended or self.output.is_blocked)
            for monitor in self._monitors:
                is_idle = monitor.is_running and monitor.status.idle >= self._launch.hang_patience
                if is_idle and not monitor.status.examined:
                    monitor.examine(self._stacks_file, now + _EXAMINATION_SECONDS)
            self._observed_at = time.monotonic()
        if now - self._refreshed_at >= _HEARTBEATS_BETWEEN_REFRESHES * self._heartbeat_seconds:
            self._tree.refresh()
            self._refreshed_at = now
        self._statuses = [status for family in self._families for status in family.statuses()]

    def _decide(self) -> Verdict | None:
        exchange = self._exchange
        # The reports come last, since one that has left may have given its reason.
        gone, has_ended, reports = exchange.lost, exchange.has_ended, dict(exchange.others)
        if final := [report.verdict for report in reports.values() if report.is_final]:
            return final[0]
        if has_ended:
            return Verdict("failure", silent_machines.diagnose_end(self._names[0]))
        silences = {
            node: exchange.silence(node)
            for node, report in reports.items()
            if not report.statuses or any(status.exit_code != 0 for status in report.statuses)
        }
        if lost := {node: seconds for node, seconds in gone.items() if node in silences}:
            diagnosis = silent_machines.diagnose_loss(lost, self._names)
            return Verdict("loss", diagnosis, lost=list(lost))
        if any(map(exchange.may_be_lost, silences)):
            return self.verdict  # A crash or a hang may be only the first sign of that.
        if exchange.newcomers:
            return Verdict("regroup")
        if self._node and silences[0] <= STALE_SECONDS:
            return reports[0].verdict  # Node 0 decides, for as long as it can be heard.
        statuses = list(self._statuses)
        for node, report in reports.items():
            statuses += report.statuses if silences.get(node, 0) <= STALE_SECONDS else ()
        return self._detector.decide(statuses, silences)

    def _publish(self, *, is_saving: bool = False) -> None:
        self._exchange.own = NodeReport(self._statuses, self.verdict, is_saving)

    def _new_memory_kills(self) -> int | None:
        count = oom_kills()
        return None if count is None or self._memory_kills is None else count - self._memory_kills


def _stopped_by(number: signal.Signals, node: int) -> Verdict:
    seen = f"the launcher on node {node} ({socket.gethostname()}) received {number.name}"
    diagnosis = Diagnosis.of([Finding.of("killed-by-signal", [seen])])
    return Verdict("failure", diagnosis, 128 + number, is_from_outside=True)
