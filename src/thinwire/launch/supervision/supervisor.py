"""One attempt on one machine: watch its ranks, share what is seen, and act on the ruling."""

import dataclasses
import math
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch.distributed as dist

from thinwire.diagnose.doctor.machine import kills_for_memory
from thinwire.diagnose.explain import RUN_FOLDER_VARIABLE
from thinwire.diagnose.finding import Diagnosis, Finding
from thinwire.launch.options import Launch
from thinwire.launch.rendezvous.meeting import Meeting
from thinwire.launch.supervision.autopsy import preemption
from thinwire.launch.supervision.board import FAREWELL_SECONDS, Board, Post, Ruling
from thinwire.launch.supervision.ending import LEAST_PATIENCE, Ending
from thinwire.launch.supervision.family import Family
from thinwire.launch.supervision.folder import RunFolder
from thinwire.launch.supervision.judge import Judge
from thinwire.launch.supervision.notices import tell
from thinwire.launch.supervision.output import Output
from thinwire.launch.supervision.stopping import StopRequests
from thinwire.launch.supervision.watch import Watch
from thinwire.worker.scratch import FOLDER_VARIABLE, PULSE_VARIABLE, Scratch

_CENSUS_SECONDS = 5
_EXAMINATION_SECONDS = 3


class Supervisor:
    def __init__(
        self,
        launch: Launch,
        folder: RunFolder,
        meeting: Meeting,
        ranks: list[int],
        requests: StopRequests,
    ) -> None:
        self._requests = requests
        self._passed_on_at = -math.inf
        self._has_scratch_failed = False
        self._launch, self._folder, self._meeting, self._ranks = launch, folder, meeting, ranks
        self._attempt = folder.begin_attempt(max(node.next_attempt for node in meeting.nodes))
        self._scratch = Path(tempfile.mkdtemp(prefix="thinwire-"))
        self._scratches = [Scratch(self._scratch / str(local)) for local in range(len(ranks))]
        for scratch in self._scratches:
            scratch.folder.mkdir()
        self._pulse = min(launch.patience / 8, 1.0)
        self._judge = Judge(launch, [node.name for node in meeting.nodes])
        self._memory_kills = kills_for_memory()
        self._observed_at = self._counted_at = time.monotonic()
        self.output = Output(launch, self._attempt, ranks, folder.note_failure)
        self.ruling: Ruling | None = None
        self.found_ddp = False
        self.store_answers = True

    @property
    def environment(self) -> Mapping[str, str]:
        return {
            FOLDER_VARIABLE: str(self._scratch),
            PULSE_VARIABLE: str(self._pulse),
            RUN_FOLDER_VARIABLE: str(self._folder.path.absolute()),
        }

    def begin(
        self, processes: Sequence[subprocess.Popen[bytes]], store: dist.Store, node: int
    ) -> None:
        self._node = node
        self._family = Family(processes, self._scratch)
        has_newcomers = self._meeting.has_newcomers if self._launch.is_elastic else None
        self._board = Board(store, node, len(self._meeting.nodes), has_newcomers)
        parts = zip(self._ranks, processes, self._scratches, self.output.logs, strict=True)
        self._watches = [Watch(*each, self._pulse) for each in parts]

    def poll(self) -> Ruling | None:
        """The final ruling, once there is one."""
        self._look()
        ruling = self._rule()
        if ruling and ruling != self.ruling:
            if ruling.kind == "hang" and ruling.diagnosis:
                limit = self._launch.hang_timeout
                outlook = (
                    f"It will be ended at {limit:g} s."
                    if limit
                    else "--hang-timeout SECONDS would end it."
                )
                self._folder.report(ruling.diagnosis, f"The job goes on. {outlook}")
            elif ruling.kind == "recovery" and self.ruling and self.ruling.kind == "hang":
                tell("the job is making progress again")
            self.ruling = ruling
        # Until the ranks have been looked at, a final ruling must not read as their end.
        self._post(is_saving=bool(self.ruling and self.ruling.kind in ("failure", "regroup")))
        return self.ruling if self.ruling and self.ruling.is_final else None

    def end(self) -> None:
        """Stop the ranks, passing on the signal that the launcher received, if it did."""
        with self._requests.deferred():
            try:
                self._stop_ranks()
            finally:
                self._family.kill()
                self._post()
                self.output.finish_lines()
                for watch in self._watches:
                    watch.complete_log()
                self.found_ddp = any(scratch.receipt.exists() for scratch in self._scratches)
                self._family.close()
                self.output.close()
                self._folder.holds_unshown_output |= self.output.is_only_logged
                # A machine that missed the news would report a good job as failed.
                is_good = self.ruling and self.ruling.kind == "success"
                self.store_answers = self._board.close(
                    max(self._launch.patience, LEAST_PATIENCE) if is_good else FAREWELL_SECONDS,
                    lambda: self._requests.insists,
                )

    def pass_on(self, number: int) -> None:
        self._passed_on_at = time.monotonic()
        for watch in self._watches:
            watch.pass_on(number)

    def _stop_ranks(self) -> None:
        received = self._requests.first
        if received and not (self.ruling and self.ruling.is_final):
            self.ruling = _stopped_by(received, self._node)
        ruling = self.ruling or Ruling("failure")
        self._post(is_saving=ruling.kind != "success")
        ending = Ending(
            self._launch,
            self._watches,
            self._family,
            self._board,
            self._requests,
            lambda: self.output.is_blocked,
        )
        if received or ruling.is_from_outside or ruling.kind == "regroup":
            is_ctrl_c = ruling.exit_status == 128 + signal.SIGINT
            ending.let_ranks_save(received or (signal.SIGINT if is_ctrl_c else signal.SIGTERM))
            if finding := preemption(self._scratches[0]):
                self.ruling = dataclasses.replace(ruling, diagnosis=Diagnosis.of([finding]))
        elif ruling.kind == "success":
            self._family.release()
        else:
            ending.let_ranks_clean_up(self._passed_on_at)
            self._take_the_culprits_status()
            ending.stop_the_healthy()

    def _take_the_culprits_status(self) -> None:
        for watch in self._watches:
            diagnosis, status = self.ruling and self.ruling.diagnosis, watch.own_exit_status
            if self.ruling and diagnosis and diagnosis.rank == watch.status.rank and status:
                self.ruling = dataclasses.replace(self.ruling, exit_status=status)

    def _check_scratch(self) -> None:
        """Without room for its heartbeat, a busy rank would look as if it were stuck."""
        probe, failure = self._scratch / "probe", None
        try:
            probe.write_bytes(b"\n")
            probe.unlink()
        except OSError as error:
            failure = error
        if failure and not self._has_scratch_failed:
            self._has_scratch_failed = True
            tell(
                f"cannot write to the folder {self._scratch}: {failure.strerror}. Until there is "
                "room, hangs and crashes are reported without stacks. TMPDIR chooses the place",
                "warning",
            )
        for watch in self._watches:
            watch.can_beat = failure is None

    def _look(self) -> None:
        if ended := [watch for watch in self._watches if watch.has_just_ended]:
            self.output.catch_up()
            for watch in ended:
                watch.note_end(self._new_memory_kills)
        now = time.monotonic()
        if now - self._observed_at >= self._pulse:
            # Time for which this process was itself suspended says nothing about the ranks.
            was_suspended = now - self._observed_at > max(self._launch.monitor_interval, 1) + 10
            self._check_scratch()
            for watch in self._watches:
                watch.observe(afresh=was_suspended or self.output.is_blocked)
            for watch in self._watches:
                status = watch.status
                if (
                    status.exit_code is None
                    and status.idle >= self._launch.patience
                    and not status.examined
                ):
                    name = f"stacks-node-{self._node}.txt" if self._board.others else "stacks.txt"
                    watch.examine(self._attempt / name, now + _EXAMINATION_SECONDS)
            self._observed_at = time.monotonic()
        if now - self._counted_at >= _CENSUS_SECONDS * self._pulse:
            self._family.take_census()
            self._counted_at = now

    def _rule(self) -> Ruling | None:
        board = self._board
        posts = dict(board.others)
        if final := next(
            (post.ruling for post in posts.values() if post.ruling and post.ruling.is_final), None
        ):
            return final
        if board.newcomers:
            return Ruling("regroup")
        silences = {
            node: board.silence(node)
            for node, post in posts.items()
            if not post.statuses or any(status.exit_code != 0 for status in post.statuses)
        }
        if self._node and not self._judge.is_lost(silences[0]):
            return posts[0].ruling  # Node 0 rules, for as long as it can be heard.
        heard = (
            post for node, post in posts.items() if not self._judge.is_lost(silences.get(node, 0))
        )
        statuses = [
            *(watch.status for watch in self._watches),
            *(s for post in heard for s in post.statuses),
        ]
        return self._judge.rule(statuses, silences)

    def _post(self, *, is_saving: bool = False) -> None:
        self._board.own = Post([watch.status for watch in self._watches], self.ruling, is_saving)

    def _new_memory_kills(self) -> int | None:
        count = kills_for_memory()
        return None if count is None or self._memory_kills is None else count - self._memory_kills


def _stopped_by(number: int, node: int) -> Ruling:
    seen = (
        f"the launcher on node {node} ({socket.gethostname()}) received "
        f"{signal.Signals(number).name}"
    )
    diagnosis = Diagnosis.of([Finding.of("killed-by-signal", [seen])])
    return Ruling("failure", diagnosis, 128 + number, is_from_outside=True)
