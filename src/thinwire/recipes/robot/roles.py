"""What `trainer`, `samplers` and `train` each do in the process that the user started."""

import dataclasses
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import closing

from thinwire.basics import locks
from thinwire.basics.cores import usable_cores
from thinwire.errors import UsageError
from thinwire.launch.options import inside_a_job
from thinwire.launch.variables import ATTEMPT_VARIABLE
from thinwire.recipes.files import open_run_folder
from thinwire.recipes.robot.crew import LOGS, Crew, when_orphaned
from thinwire.recipes.robot.options import Learning, Meeting, Sampling, Together
from thinwire.recipes.robot.stores.opening import first_contact
from thinwire.terminal import say
from thinwire.worker.schedulers import scheduled_place, whole_number

_SUPERVISOR_VARIABLE, _RESTARTS_VARIABLE = "THINWIRE_ROBOT_SUPERVISOR", "THINWIRE_ROBOT_RESTARTS"
_TRAINER_RESTARTS = 3
_KILLS = (signal.SIGKILL, signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS)
_GLANCE_SECONDS = 0.1


def greet(given: Meeting) -> None:
    open_run_folder(given.completed().folder)
    for line in given.replacements():
        say(line)
    for weakness in first_contact(given.completed()):
        say(weakness, "warning")


def run_trainer(given: Learning, arguments: Sequence[str]) -> int:
    options = dataclasses.replace(whole := given.completed(), run_dir=whole.folder)
    if supervisor := os.environ.pop(_SUPERVISOR_VARIABLE, None):
        when_orphaned(int(supervisor), lambda: os.kill(os.getpid(), signal.SIGTERM))
    elif not inside_a_job(options) or (ATTEMPT_VARIABLE not in os.environ and _is_rank_0()):
        greet(given)  # Before torch, which takes seconds to load.
    import thinwire
    from thinwire.recipes import resuming, start
    from thinwire.recipes.robot.intake import SET_ASIDE
    from thinwire.recipes.robot.supply import REPLAY
    from thinwire.recipes.robot.trainer import Trainer
    from thinwire.sync.methods.spec import families, parse_method

    parse_method(spec := options.compress or "dense")
    if "dgc" in families(spec):
        raise UsageError("dgc needs SGD, and TD3 trains with Adam; use thin or int4")
    if start.needs_a_launcher(options):
        return start.launch_again(options, ["robot", "trainer", *arguments])
    open_run_folder(options.folder)
    job = thinwire.init()
    signal.signal(signal.SIGINT, lambda *_: signal.raise_signal(signal.SIGTERM))  # That saves.
    is_fresh = options.fresh and os.environ.get(_RESTARTS_VARIABLE, "0") == "0"
    resuming.clear_if_asked(options.folder, fresh=is_fresh, also=(REPLAY, SET_ASIDE))
    Trainer(job, options, options.environment()).run()
    return 0


def _is_rank_0() -> bool:
    return (place.rank if (place := scheduled_place()) else whole_number("RANK")) == 0


def run_samplers(given: Sampling) -> int:
    greet(given)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with closing(Crew(given.completed())) as crew:
        while crew.tend():
            time.sleep(_GLANCE_SECONDS)
    say("the trainer has finished")
    return 0


def run_together(given: Together, arguments: Sequence[str]) -> int:
    """`arguments` are the trainer's."""
    options = dataclasses.replace(whole := given.completed(), env=whole.environment().id)
    open_run_folder(options.folder)
    (options.folder / LOGS).mkdir(exist_ok=True)
    lock = locks.claim(options.folder / LOGS)
    greet(given)
    with closing(Crew(options)) as crew, closing(_TrainerProcess(options, arguments)) as trainer:
        while (status := trainer.tend()) is None:
            crew.tend()
            time.sleep(_GLANCE_SECONDS)
    lock.release()
    return status


class _TrainerProcess:
    def __init__(self, options: Together, arguments: Sequence[str]) -> None:
        self._command = [
            sys.executable,
            "-P",
            "-u",
            "-m",
            "thinwire",
            "robot",
            "trainer",
            *arguments,
        ]
        ranks = (
            int(options.nproc_per_node) if options.nproc_per_node.isdecimal() else usable_cores()
        )
        self._threads = max((usable_cores() - (options.samplers or 1)) // ranks, 1)
        self._restarts, self._is_stopping = 0, False
        self._start()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, self._ask_to_stop)

    def tend(self) -> int | None:
        """Its exit status, once it has ended for good."""
        if (status := self._process.poll()) is None:
            return None
        number = -status if status < 0 else status - 128
        if number in _KILLS and not self._is_stopping and self._restarts < _TRAINER_RESTARTS:
            self._restarts += 1
            count = f"restart {self._restarts} of {_TRAINER_RESTARTS}"
            say(f"the trainer has died of {signal.Signals(number).name} ({count})", "warning")
            self._start()
            return None
        return 128 + number if status < 0 else status

    def close(self) -> None:
        self._process.terminate()
        self._process.wait()  # It is saving, for however long that takes.

    def _start(self) -> None:
        own = {_RESTARTS_VARIABLE: str(self._restarts), _SUPERVISOR_VARIABLE: str(os.getpid())}
        environment = {"OMP_NUM_THREADS": str(self._threads), **os.environ, **own}
        # In a group of its own, Ctrl-C reaches it only through us, as a request to save and stop.
        self._process = subprocess.Popen(
            self._command, env=environment, stdin=subprocess.DEVNULL, start_new_session=True
        )

    def _ask_to_stop(self, *_: object) -> None:
        self._is_stopping = True
        self._process.terminate()
