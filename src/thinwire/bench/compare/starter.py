"""Start one rank for each order that arrives on a socket, and end it when that closes.

A recipe's ranks are forked from here, so that a comparison imports torch once and not for each run.
Run as `python -m thinwire.bench.compare.starter SOCKET [RECIPE_MODULE]`.
"""

import contextlib
import faulthandler
import gc
import importlib
import io
import os
import runpy
import signal
import sys
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import TypedDict

from thinwire.bench.compare.logs import Log
from thinwire.launch.in_rank import tracing
from thinwire.launch.in_rank.measuring import TRACE_VARIABLE


class Order(TypedDict):
    command: list[str]
    """A program, or for a recipe the arguments of `thinwire`."""
    environment: dict[str, str]
    log: str
    shows_output: bool
    """Whether standard output goes to the terminal, and not to the log."""
    keeps_output: bool
    """Whether the score is in it, which must be read before anything is redacted."""
    samples: str
    interface: str | None


class End(TypedDict):
    status: int
    output: str
    trouble: int | None
    """The error number, if the log could not be written."""


def _warm_up(module: str) -> None:
    gc.disable()  # Collecting among torch's lasting objects takes a third of the import.
    # An optimizer imports the compiler when it is made.
    for name in (
        module,
        "thinwire.recipes.start",
        "thinwire.launch.in_rank.meter",
        "torch._dynamo",
    ):
        importlib.import_module(name)
    with contextlib.suppress(Exception):  # The rank will say what is wrong with Numba.
        importlib.import_module("thinwire.kernels.cpu")
        importlib.import_module("numba").njit(lambda: 0)()
    gc.freeze()
    gc.enable()


def _serve(line: Connection) -> Order:
    """Returns only in a new rank. While one runs, any message stops it."""
    while True:
        if (order := line.recv()) is None:
            continue  # That rank had ended already.
        reading, writing = os.pipe()
        if not (rank := os.fork()):
            os.setpgid(0, 0)
            line.close()
            for stream in (2,) if order["shows_output"] else (1, 2):
                os.dup2(writing, stream)
            for end in (reading, writing):
                os.close(end)
            return order
        with contextlib.suppress(OSError):  # Whichever of us is first makes the group.
            os.setpgid(rank, rank)
        log = Log(reading, Path(order["log"]), keeps_output=order["keeps_output"])
        try:
            while not (ended := os.waitpid(rank, os.WNOHANG))[0]:
                is_stopped = line in wait([line, reading], 0.05) and line.recv() is None
                log.copy()
                if is_stopped or log.trouble:
                    os.kill(rank, signal.SIGKILL)
        finally:
            with contextlib.suppress(OSError):
                os.killpg(rank, signal.SIGKILL)  # With its loader's workers.
            if trace := order["environment"].get(TRACE_VARIABLE):
                with contextlib.suppress(OSError):
                    os.utime(trace)  # A file that changes after this is not the run's doing.
            output = log.finish()
            os.close(writing)
        status = os.waitstatus_to_exitcode(ended[1])
        line.send(End(status=status, output=output, trouble=log.trouble))


def _become(order: Order, *, is_recipe: bool) -> None:
    os.environ.update(order["environment"])
    if not is_recipe:
        os.execvp(order["command"][0], order["command"])
    from thinwire.launch.in_rank.meter import Meter

    # The old one remembers whether its file could seek, and a pipe cannot.
    sys.stdout = io.TextIOWrapper(io.FileIO(1, "w", closefd=False), write_through=True)
    faulthandler.enable()
    Meter(Path(order["samples"]), order["interface"]).install()
    tracing.start()
    sys.argv = ["thinwire", *order["command"]]
    runpy.run_module("thinwire", run_name="__main__")


if __name__ == "__main__":
    descriptor, *recipe = sys.argv[1:]
    if recipe:
        _warm_up(recipe[0])
    try:
        own = _serve(Connection(int(descriptor)))
    except (EOFError, ConnectionError):
        os._exit(0)
    _become(own, is_recipe=bool(recipe))
