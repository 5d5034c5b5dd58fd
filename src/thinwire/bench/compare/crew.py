"""This machine's ranks, started again for each run."""

import contextlib
import errno
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path

from thinwire.basics.cores import threads_for_each
from thinwire.bench.compare import starter
from thinwire.bench.compare.outcome import RankReport, Sample
from thinwire.bench.compare.plan import Trial
from thinwire.bench.compare.workloads import Workload
from thinwire.diagnose.secrets import shortened
from thinwire.errors import ThinwireError
from thinwire.launch.in_rank.bootstrap import environment_for_ranks
from thinwire.launch.in_rank.measuring import TRACE_VARIABLE, environment_for_metering
from thinwire.worker.scratch import read

_GRACE_SECONDS = 2
"""For the rank that caused a failure to finish saying why."""
_NEARLY_FULL_BYTES = 2**26
_ERROR = re.compile(
    r"^(?:\[rank\d+\]: )?(?:thinwire: error: (.*)|([\w.]*(?:Error|Exception)\b.*))", re.M
)


@dataclass(frozen=True, kw_only=True)
class Seat:
    """Where one rank runs."""

    rank: int
    environment: Mapping[str, str]
    counted: str | None
    """The interface whose bytes are counted. Without one, payloads are."""
    prefix: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Crew:
    workload: Workload
    seats: Sequence[Seat]
    lines: Sequence[Connection]
    timeout: float | None
    shows_output: bool
    trace: Path | None
    """Where the ranks note what they read and write."""

    def run(
        self, trial: Trial, port: int, folder: Path, scratch: Path, must_stop: Callable[[], bool]
    ) -> list[RankReport]:
        """Logs go to `folder`, and all that need not be kept to `scratch`."""
        orders = [self._order(seat, trial, port, folder, scratch) for seat in self.seats]
        try:
            for line, order in zip(self.lines, orders, strict=True):
                line.send(order)
            ends, is_late = self._await(must_stop)
        except (EOFError, ConnectionError):
            raise ThinwireError("a process that starts ranks has died") from None
        reports = []
        for seat, line, order in zip(self.seats, self.lines, orders, strict=True):
            error, end = None, ends.get(line)
            if end and end["trouble"]:
                raise OSError(end["trouble"], os.strerror(end["trouble"]))
            if end and end["status"]:
                error = _last_words(Path(order["log"]), end["status"])
                _stop_if_full(folder, error)
            elif not end and is_late:
                error = f"it was still running after --timeout {self.timeout:g} s"
            samples = _samples(Path(order["samples"]))
            output = end["output"] if end else ""
            reports.append(RankReport(rank=seat.rank, error=error, samples=samples, output=output))
        return reports

    def _order(
        self, seat: Seat, trial: Trial, port: int, folder: Path, scratch: Path
    ) -> starter.Order:
        samples, environment = scratch / f"samples-{seat.rank}.jsonl", {"MASTER_PORT": str(port)}
        if not self.workload.module:
            spec = None if self.workload.chooses_method else trial.method
            environment |= environment_for_ranks(spec)
            environment |= environment_for_metering(samples, seat.counted, trial.seed)
        if self.trace:
            environment[TRACE_VARIABLE] = str(self.trace.absolute())
        return starter.Order(
            command=self.workload.command(trial, scratch),
            environment=environment,
            log=str(folder / f"rank-{seat.rank}.log"),
            shows_output=self.shows_output and seat.rank == 0,
            keeps_output=self.workload.prints_score and seat.rank == 0,
            samples=str(samples),
            interface=seat.counted,
        )

    def _await(self, must_stop: Callable[[], bool]) -> tuple[dict[Connection, starter.End], bool]:
        """The ends of the ranks that were not stopped, and whether time ran out."""
        ends: dict[Connection, starter.End] = {}
        deadline = limit = time.monotonic() + (self.timeout or math.inf)
        running = list(self.lines)
        while running and time.monotonic() < deadline:
            ready = wait(running, 0.2)
            ends |= {line: line.recv() for line in running if line in ready}
            running = [line for line in running if line not in ends]
            if must_stop() or any(end["status"] for end in ends.values()):
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        for line in running:
            line.send(None)
        for line in running:
            line.recv()
        return ends, deadline == limit


@contextmanager
def hired(
    workload: Workload,
    seats: Sequence[Seat],
    timeout: float | None,
    *,
    shows_output: bool = False,
    trace: Path | None = None,
) -> Iterator[Crew]:
    # A recipe would read PET_* as flags, and start a launcher of its own.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PET_")}
    inherited.setdefault("OMP_NUM_THREADS", str(threads_for_each(len(seats))))
    with ExitStack() as stack:
        lines = []
        for seat in seats:
            ours, theirs = Pipe()
            command = [sys.executable, "-P", "-u", "-m", starter.__name__, str(theirs.fileno())]
            with theirs:
                process = subprocess.Popen(
                    [*seat.prefix, *command, *filter(None, [workload.module])],
                    env={**inherited, **seat.environment},
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # Ctrl-C is for us alone.
                )
            stack.enter_context(process)
            lines.append(stack.enter_context(ours))
        yield Crew(
            workload=workload,
            seats=seats,
            lines=lines,
            timeout=timeout,
            shows_output=shows_output,
            trace=trace,
        )


def _samples(path: Path) -> list[Sample]:
    samples: list[Sample] = list(map(json.loads, read(path).split("\n")[:-1]))
    return list({sample["step"]: sample for sample in samples}.values())


def _stop_if_full(folder: Path, error: str) -> None:
    """Every later run would fail too. This must look before the run's scratch files are deleted."""
    for number in (errno.ENOSPC, errno.EDQUOT):
        is_ours = number == errno.EDQUOT or shutil.disk_usage(folder).free < _NEARLY_FULL_BYTES
        if is_ours and os.strerror(number) in error:
            raise OSError(number, os.strerror(number))


def _last_words(log: Path, status: int) -> str:
    text = ""
    with contextlib.suppress(OSError), log.open("rb") as file:
        file.seek(max(log.stat().st_size - 2**16, 0))
        text = file.read().decode(errors="replace").strip()
    if status < 0:
        return f"it was killed by signal {-status} ({signal.strsignal(-status)})"
    if errors := _ERROR.findall(text):
        return shortened("".join(errors[-1]), 300)
    last = text.rpartition("\n")[2]
    return shortened(f"it exited with status {status}" + (f" after: {last}" if last else ""), 300)
