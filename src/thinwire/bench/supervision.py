"""What supervision costs: one small job under torchrun and under `thinwire run`.

The two jobs take turns, with the other's processes all stopped, so that a change in the machine's
speed favours neither and each pays for its own launcher.
"""

import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from thinwire.errors import ThinwireError

_TURN_SECONDS = 1.0
_LAUNCHERS = {
    "torchrun": (
        "torch.distributed.run --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 "
        "--local-addr=127.0.0.1"
    ),
    "thinwire run": "thinwire run",
}
_JOB = """
import itertools, os, sys, torch
torch.distributed.init_process_group("gloo")
layers = (torch.nn.Linear(256, 256) for _ in range(4))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
counter = os.open(sys.argv[1], os.O_WRONLY)
for step in itertools.count(1):
    model(torch.ones(128, 256)).sum().backward()
    model.zero_grad()
    if os.environ["RANK"] == "0":
        os.pwrite(counter, b"%12d" % step, 0)
"""


@dataclass(frozen=True, kw_only=True)
class SupervisionResult:
    name: str
    start_seconds: float
    """The median time from the command to the end of the first step."""
    step_seconds: float
    extra_step_time: float
    """Over torchrun's, as a fraction: the mean over rounds."""
    standard_error: float
    launcher_cpu: float


def time_supervision(starts: int, rounds: int) -> list[SupervisionResult]:
    started: dict[str, list[float]] = {name: [] for name in _LAUNCHERS}
    for _ in range(starts):
        for name, times in started.items():
            with _running(name) as job:
                times.append(job.start_seconds)
    with ExitStack() as stack:
        jobs = {}
        for name in _LAUNCHERS:
            jobs[name] = stack.enter_context(_running(name))
            jobs[name].send(signal.SIGSTOP)
        for _ in range(rounds):
            for job in jobs.values():
                job.take_turn()
    results = []
    for name, job in jobs.items():
        extra = [
            ours / theirs - 1
            for ours, theirs in zip(job.steps, jobs["torchrun"].steps, strict=True)
        ]
        results.append(
            SupervisionResult(
                name=name,
                start_seconds=statistics.median(started[name]),
                step_seconds=statistics.mean(job.steps),
                extra_step_time=statistics.mean(extra),
                standard_error=statistics.pstdev(extra) / rounds**0.5,
                launcher_cpu=job.launcher_seconds / (rounds * _TURN_SECONDS),
            )
        )
    return results


class _Job:
    def __init__(self, launcher: psutil.Popen, counter: Path) -> None:
        self._launcher, self._counter, began = launcher, counter, time.perf_counter()
        while not self._count():
            if launcher.poll() is not None:
                raise ThinwireError(f"`{' '.join(launcher.args[2:4])}` failed to start the job")
            time.sleep(0.01)
        self.start_seconds = time.perf_counter() - began
        self._processes = [launcher, *launcher.children(recursive=True)]
        self.steps: list[float] = []
        """The mean step of each turn, in seconds."""
        self.launcher_seconds = 0.0

    def take_turn(self) -> None:
        count, cpu, began = self._count(), sum(self._launcher.cpu_times()[:2]), time.perf_counter()
        self.send(signal.SIGCONT)
        time.sleep(_TURN_SECONDS)
        self.send(signal.SIGSTOP)
        self.steps.append((time.perf_counter() - began) / max(self._count() - count, 1))
        self.launcher_seconds += sum(self._launcher.cpu_times()[:2]) - cpu

    def send(self, number: int) -> None:
        for process in self._processes:
            process.send_signal(number)

    def _count(self) -> int:
        return int(self._counter.read_bytes() or 0)


@contextmanager
def _running(name: str) -> Iterator[_Job]:
    with tempfile.TemporaryDirectory(prefix="thinwire-") as folder:
        Path(folder, "job.py").write_text(_JOB)
        (counter := Path(folder, "counter")).touch()
        command = [
            sys.executable,
            "-m",
            *_LAUNCHERS[name].split(),
            "--nproc-per-node=2",
            "job.py",
            "counter",
        ]
        with psutil.Popen(
            command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as launcher:
            try:
                yield _Job(launcher, counter)
            finally:
                for process in (
                    (launcher, *launcher.children(recursive=True))
                    if launcher.poll() is None
                    else ()
                ):
                    process.send_signal(signal.SIGCONT)
                launcher.terminate()
