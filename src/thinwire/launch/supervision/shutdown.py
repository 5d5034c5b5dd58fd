"""Stop one machine's ranks, without cutting short a save on any machine."""

import contextlib
import math
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import psutil

from thinwire.diagnose.finding import name_ranks
from thinwire.launch.config.options import Launch
from thinwire.launch.monitoring.activity import Activity
from thinwire.launch.monitoring.family import Family
from thinwire.launch.monitoring.rank_monitor import RankMonitor
from thinwire.launch.processes.notices import notify
from thinwire.launch.processes.output import Output
from thinwire.launch.processes.tree import ProcessTree
from thinwire.launch.supervision.status_exchange import StatusExchange
from thinwire.launch.supervision.stop_requests import StopRequests

_ANNOUNCE_SECONDS = 1.0
_ANNOUNCE_AFTER_LOSS_SECONDS = 8.0
_LOOK_SECONDS = 0.5

# Once the job is to end, a rank is killed when it has done no work for this many seconds.
LEAST_PATIENCE = 30.0
"""As torchrun gives a rank in all."""
_PATIENCE_IN_COLLECTIVES = {signal.SIGINT: 10.0}
_PATIENCE_TO_SAVE = 120.0
"""For ranks that are known to save a checkpoint."""
_PATIENCE_AFTER_FAILURE = 2.0
_PATIENCE_IN_TEARDOWN = 3.0
"""For a failed rank that has run its exit handlers. NCCL may never let it go."""
_LEFTOVER_PATIENCE = 3.0
"""For a process that has outlived its rank."""


@dataclass
class RemainingProcesses:
    """Those on this machine that have not ended yet, and may be saving."""

    monitors: Sequence[RankMonitor]
    patience: float
    patience_in_collectives: float
    tree: ProcessTree | None = None
    """With it, what outlives a rank counts too."""
    counts: Callable[[RankMonitor], bool] = lambda monitor: monitor.is_running
    spared: Sequence[Family] = ()
    """Their scripts are asked to stop once their ranks have."""
    _leftovers: dict[int, Activity] = field(default_factory=dict)
    _since: float = field(default_factory=time.monotonic)

    @property
    def have_ended(self) -> bool:
        """Cheap enough to ask often."""
        return not (any(map(self.counts, self.monitors)) or (self.tree and self.tree.has_members))

    def at_work(self, *, afresh: bool) -> str:
        """Who is still worth waiting for, in words."""
        ranks = []
        for family in self.spared:
            if self.tree and not any(monitor.is_running for monitor in family.ranks):
                self.tree.ask_spared(family.script.status.pid)
        for monitor in filter(self.counts, self.monitors):
            monitor.observe(afresh=afresh)
            status = monitor.status
            waits = status.waits_in or (status.is_parent and status.awaits_children)
            patience = self.patience_in_collectives if waits else self.patience
            idle = min(monitor.status.idle, time.monotonic() - self._since)
            if idle < patience or _awaits_disk(monitor.script_pid):
                ranks.append(monitor.status.rank)
        leftovers = [f"process {pid}" for pid in self._leftovers_at_work()]
        return name_ranks(ranks) if ranks else ", ".join(leftovers[:3])

    def _leftovers_at_work(self) -> Iterator[int]:
        """Such as a script whose shell has died of the signal, or the ranks that it spawned."""
        scripts = {monitor.script_pid for monitor in self.monitors}
        for pid in self.tree.leftovers() if self.tree else ():
            activity = self._leftovers.setdefault(pid, Activity(pid))
            activity.observe({}, [], is_silent=False, output=0)
            patience = self.patience if pid in scripts else _LEFTOVER_PATIENCE
            if time.monotonic() - activity.worked_at < patience or _awaits_disk(pid):
                yield pid


@dataclass
class Shutdown:
    launch: Launch
    families: Sequence[Family]
    tree: ProcessTree
    exchange: StatusExchange
    requests: StopRequests
    output: Output
    on_loss: Callable[[], None]
    _has_announced: bool = False

    @property
    def monitors(self) -> list[RankMonitor]:
        return [monitor for family in self.families for monitor in family.monitors]

    @property
    def _patience(self) -> float:
        return max(self.launch.hang_timeout or self.launch.hang_warning, LEAST_PATIENCE)

    @property
    def _savers(self) -> list[int]:
        return [pid for each in self.monitors if (pid := each.link.saver_pid)]

    def let_ranks_save(self, number: signal.Signals) -> None:
        savers = self._savers if number == signal.SIGTERM else []
        patience = self._patience, _PATIENCE_IN_COLLECTIVES.get(number, LEAST_PATIENCE)
        if savers:
            patience = (max(self._patience, _PATIENCE_TO_SAVE),) * 2
        for monitor in self.monitors:  # To learn the script's id, while a shell above it lives.
            monitor.observe(afresh=False)
        first, spared = set(savers), []
        # Ctrl-C is for the whole group, as at a terminal: Python then waits for its children.
        for family in self.families if number != signal.SIGINT else ():
            if hearing := family.first_to_hear(number):
                first.update(monitor.script_pid for monitor in hearing)
                spared += [family] * (family.script not in hearing)
                with contextlib.suppress(OSError):
                    family.script.link.folder.stopping.touch()
        self.tree.ask_to_stop(number, sorted(first))
        remaining = RemainingProcesses(self.monitors, *patience, self.tree, spared=spared)
        self._wait_for(remaining, f"after {number.name}")

    def let_ranks_clean_up(self, passed_on_at: float) -> None:
        """An exit handler may be saving a checkpoint, and `python` would wait for it."""
        if time.monotonic() - passed_on_at < self._patience:  # So may a signal's handler.
            self._wait_for(RemainingProcesses(self.monitors, LEAST_PATIENCE, 0), "after SIGUSR1")
        monitors = [each for each in self.monitors if each.status.idle < self.launch.hang_patience]
        deadline = time.monotonic() + LEAST_PATIENCE

        def cleans_up(monitor: RankMonitor) -> bool:
            # Python also waits for child processes, which may never have been told to end.
            is_held_up = monitor.awaits_children and time.monotonic() > deadline
            is_in_teardown = monitor.status.exiting and monitor.status.idle > _PATIENCE_IN_TEARDOWN
            return monitor.is_cleaning_up and not is_held_up and not is_in_teardown

        remaining = RemainingProcesses(monitors, LEAST_PATIENCE, 0, counts=cleans_up)
        self._wait_for(remaining, "since the job has failed")

    def stop_the_healthy(self) -> None:
        """One that ignores the signal and works on must not keep a failed job from ending."""
        self.tree.ask_to_stop(signal.SIGTERM)
        # Checkpoints notes the signal, but cannot save without the rank that has failed.
        limit = _PATIENCE_AFTER_FAILURE if self._savers else LEAST_PATIENCE
        patience = _PATIENCE_AFTER_FAILURE
        remaining = RemainingProcesses(self.monitors, patience, patience)
        self._wait_for(remaining, "since the job has failed", limit, quietly=patience + 1)

    def _wait_for(
        self,
        remaining: RemainingProcesses,
        reason: str,
        limit: float = math.inf,
        quietly: float = _ANNOUNCE_SECONDS,
    ) -> None:
        """Also for other machines, whose ranks may need ours, or this machine's store."""
        started, looked_at, here = time.monotonic(), -math.inf, ""
        while not self.requests.insists:
            now = time.monotonic()
            if self.exchange.lost:  # No collective will end.
                self.on_loss()
                quietly = max(quietly, _ANNOUNCE_AFTER_LOSS_SECONDS)
                remaining.patience_in_collectives = min(
                    remaining.patience_in_collectives, _PATIENCE_AFTER_FAILURE
                )
            if now - started > limit or remaining.have_ended:
                here = ""
            elif now - looked_at > (_LOOK_SECONDS if now - started > _LOOK_SECONDS else 0.1):
                here, looked_at = remaining.at_work(afresh=self.output.is_blocked), now
            elsewhere = self.exchange.saving
            self.exchange.publish_saving(bool(here))
            if not (here or elsewhere):
                return
            if now - started > quietly and not self._has_announced:
                self._has_announced = True
                notify(
                    f"waiting for {here or 'the other machines'} to finish {reason}, in case of a "
                    f"save. Press Ctrl-C {'again' if self.requests.first else 'twice'} to end "
                    "the job at once"
                )
            time.sleep(0.02)


def _awaits_disk(pid: int) -> bool:
    """No counter moves during a long fsync."""
    try:
        return bool(psutil.Process(pid).status() == psutil.STATUS_DISK_SLEEP)
    except psutil.Error:
        return False
