"""Start samplers, and start again any that crashes, or that hangs past --sampler-timeout."""

import faulthandler
import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from thinwire import ThinwireError
from thinwire.console import redact, say
from thinwire.recipes.robot.options import SamplerOptions
from thinwire.recipes.robot.waiting import Phase

LOGS = "samplers"

_FAILURES_IN_A_ROW = 5
_REPORT_SECONDS = 60
_START_SECONDS = 120
"""For imports, and a simulator that loads slowly."""
_BEATS, _EPISODES, _PHASE = range(3)
_STACK_SIGNAL = signal.SIGUSR2


class SamplerPool:
    def __init__(self, options: SamplerOptions) -> None:
        (options.folder / LOGS).mkdir(parents=True, exist_ok=True)
        self._processes = [_SamplerProcess(options, n + 1) for n in range(options.samplers or 1)]

    def poll(self) -> bool:
        """Whether they go on: one that has seen the trainer finish speaks for all."""
        return all(process.poll() for process in self._processes)

    def close(self) -> None:
        for process in self._processes:
            process.stop()


class _SamplerProcess:
    _beats: int
    _is_reported: bool

    def __init__(self, options: SamplerOptions, number: int) -> None:
        self._options, self._number, self._failures = options, number, 0
        self._log = options.folder / LOGS / f"sampler-{number}.log"
        self._log.touch()  # A full disk is then our error, and not a sampler's.
        self._start()

    def poll(self) -> bool:
        status, phase = self._process.exitcode, self._counts[_PHASE]
        if status == 0 and phase == Phase.FINISHED:
            return False
        if self._counts[_BEATS] != self._beats or phase == Phase.AT_THE_STORE:
            self._beats, self._beat_at = self._counts[_BEATS], time.monotonic()
            self._is_reported = False
        patience = self._options.sampler_timeout or _REPORT_SECONDS
        patience = patience if phase == Phase.PLAYING else max(patience, _START_SECONDS)
        if status is not None:
            self._start_again(self._cause(status))
        elif time.monotonic() - self._beat_at > patience and not self._is_reported:
            self._handle_stall(f"has taken no step for {patience:g} s")
        return True

    def stop(self) -> None:
        self._process.kill()
        self._process.join()

    def _handle_stall(self, news: str) -> None:
        """Only its user knows whether a task may take so long."""
        if self._counts[_PHASE] != Phase.SPAWNED:  # Until then, the signal would end it.
            os.kill(self._process.pid or 0, _STACK_SIGNAL)
            time.sleep(0.2)
        if self._options.sampler_timeout:
            self._start_again(news)
        else:
            self._is_reported = True
            advice = "If it hangs, --sampler-timeout starts it again"
            say(f"sampler {self._number} {news}; see {self._log}. {advice}", "warning")

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._counts, (self._error_pipe, pipe) = context.RawArray("q", 3), context.Pipe(False)
        arguments = (self._options, self._number, self._counts, pipe, self._log, os.getpid())
        self._process = context.Process(target=_sample, args=arguments)
        self._process.start()
        pipe.close()
        self._beats, self._beat_at, self._is_reported = 0, time.monotonic(), False

    def _cause(self, status: int) -> str:
        try:
            said = self._error_pipe.recv() if self._error_pipe.poll() else None
        except EOFError:
            said = None
        if isinstance(said, ThinwireError):
            raise said
        if said:
            return f"has raised {said}"
        if status < 0:
            return f"has died of {signal.Signals(-status).name}"
        return f"has exited ({status})"

    def _start_again(self, cause: str) -> None:
        self.stop()
        self._failures = 1 if self._counts[_EPISODES] else self._failures + 1
        news = f"sampler {self._number} {cause}"
        if self._failures >= _FAILURES_IN_A_ROW:
            raise ThinwireError(
                f"{news}. It has failed {self._failures} times without an episode; see {self._log}"
            )
        say(f"{news}, and starts again. See {self._log}", "warning")
        self._start()


def _sample(
    options: SamplerOptions,
    number: int,
    counts: Any,
    error_pipe: Connection,
    log: Path,
    parent: int,
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The supervisor decides when it ends.
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ.setdefault("LP_NUM_THREADS", "0")  # Mesa's would fight the trainer for the cores.
    when_orphaned(parent, lambda: os._exit(1))
    record = log.open("a", buffering=1, encoding="utf-8", errors="replace")
    faulthandler.enable(record)
    faulthandler.register(_STACK_SIGNAL, record)

    def beat(phase: Phase) -> None:
        counts[_BEATS] += 1
        counts[_PHASE] = phase

    beat(Phase.STARTING)
    from thinwire.recipes.robot.sampler import Finished, Sampler

    try:
        sampler = Sampler(options, number, beat)
        while True:
            sampler.deliver_one()
            counts[_EPISODES] += 1
    except Finished:
        beat(Phase.FINISHED)
    except ThinwireError as error:
        error_pipe.send(type(error)(f"sampler {number}: {error}"))
    except Exception as error:
        with suppress(OSError):  # A full disk must not hide the error.
            record.write(redact(traceback.format_exc()))
        error_pipe.send(redact(traceback.format_exception_only(error)[0].strip())[:300])
    os._exit(0)  # A simulator's own threads and finalisers might never let go.


def when_orphaned(parent: int, action: Callable[[], object]) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        action()

    threading.Thread(target=watch, daemon=True).start()
