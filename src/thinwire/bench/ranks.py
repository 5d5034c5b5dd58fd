"""Run a job through the launcher, with an agent on each host, and leave no process behind.

Agents are forked from this process, so that none of them has to import torch again.
"""

import errno
import importlib
import json
import os
import random
import re
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection, Pipe, wait
from multiprocessing.context import ForkProcess
from pathlib import Path
from typing import Any

from thinwire.basics.cores import threads_for_each
from thinwire.basics.sockets import LOOPBACK
from thinwire.bench.links import Host
from thinwire.diagnose.finding import Diagnosis
from thinwire.diagnose.render import render
from thinwire.errors import ThinwireError
from thinwire.launch.agent import run_ranks
from thinwire.launch.config.options import Launch
from thinwire.launch.supervision.folder import RunFolder
from thinwire.terminal import survive_any_encoding, takes_colour
from thinwire.tunnel import keys
from thinwire.tunnel.client import Tunnel

STDIN, STDOUT, STDERR = 0, 1, 2

_POLL_SECONDS = 1.0
_INTERRUPTS, _SECONDS_BETWEEN_INTERRUPTS = 20, 0.3
_NEARLY_FULL_BYTES = 2**26
_NO_GPUS = dict.fromkeys(["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"], "")
_NCCL_ON_SOCKETS = {
    **dict.fromkeys(["NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE", "NCCL_IB_DISABLE"], "1"),
    **dict.fromkeys(["NCCL_NVLS_ENABLE", "NCCL_MNNVL_ENABLE", "NCCL_COLLNET_ENABLE"], "0"),
    "NCCL_NET": "Socket",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_SOCKET_FAMILY": "AF_INET",
}
"""NVLink, shared memory, InfiniBand and a cloud's plugin would each go round an emulated link."""


class JobFailed(ThinwireError):
    """Its message is the cause, in one line."""


@dataclass(frozen=True)
class Agent:
    """The launcher of one machine, which may be an emulated one."""

    launch: Launch
    host: Host | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    tunnel: Tunnel | None = None
    """If the machines have met already."""


def agents_on(hosts: Sequence[Host], gpus: Sequence[Mapping[str, str]] = ()) -> list[Agent]:
    """For one job with a rank on each host. They meet apart from the link that is measured."""
    launch = Launch(
        nnodes=str(len(hosts)),
        master_addr=hosts[0].control_address,
        master_port=free_port(),
        rdzv_id=str(os.getpid()),
    )
    shared = {
        keys.VARIABLE: keys.fresh().secret,
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads_for_each(len(hosts)))),
        # The user's choice of interface means nothing there. An empty one overrules nccl.conf too.
        **dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], ""),
        **_NCCL_ON_SOCKETS,
    }
    return [
        Agent(
            replace(launch, node_rank=node, local_addr=host.address),
            host,
            {**shared, **(gpus[node] if gpus else _NO_GPUS)},
        )
        for node, host in enumerate(hosts)
    ]


def free_port() -> int:
    """Below the kernel's own range, where any connection could take it before it is used."""
    for port in random.SystemRandom().sample(range(20_000, 29_000), 100):
        with suppress(OSError), socket.create_server((LOOPBACK, port)):
            return port
    raise ThinwireError(f"cannot listen on any port of {LOOPBACK}")


@dataclass(frozen=True, kw_only=True)
class HostedJob:
    command: Sequence[str]
    folder: Path
    """For the launcher's logs and diagnosis."""
    environment: Mapping[str, str]
    compress: str | None = None
    """The method to impose, as `thinwire run --compress` does."""
    stdout: int | None = None
    stderr: int | None = None
    """Descriptors that get the first rank's output, as it was printed."""
    after_ranks: Callable[[], None] = lambda: None
    """Each agent calls it last, even if this process has been killed."""

    def run(self, agents: Sequence[Agent], poll: Callable[[], None] = lambda: None) -> None:
        """`poll` is called about once a second, and ends the job by raising."""
        pipes: list[Connection] = []
        with ExitStack() as processes, ExitStack() as open_pipes:
            for agent in agents:
                job = replace(self, stdout=None, stderr=None) if pipes else self
                ours, theirs = Pipe()
                pipes.append(open_pipes.enter_context(ours))
                process = ForkProcess(target=job._be_agent, args=(agent, theirs, pipes))
                with theirs:
                    process.start()
                processes.callback(process.join)
            self._follow(pipes, poll)

    def _follow(self, pipes: Sequence[Connection], poll: Callable[[], None]) -> None:
        """Agents agree on how a job has ended, so the first to finish speaks for all."""
        diagnosis, shown = None, ""
        for message in _messages(pipes, poll):
            match message:
                case Exception():
                    raise message
                case Diagnosis():
                    diagnosis, text = message, render(message, colour=takes_colour(sys.stderr))
                    _raise_if_full(self.folder, text)
                    if text != shown:
                        print(f"\n{text}\n", file=sys.stderr)
                        shown = text
                case 0:
                    return
                case _:
                    raise JobFailed(_cause(diagnosis) if diagnosis else "its launcher has died")

    def _be_agent(self, agent: Agent, pipe: Connection, parents_ends: Sequence[Connection]) -> None:
        os.setsid()  # Ctrl-C is for the parent alone.
        for end in parents_ends:
            end.close()
        sys.stderr = nowhere = Path(os.devnull).open("w")  # noqa: SIM115
        os.dup2(os.open(os.devnull, os.O_RDONLY), STDIN)
        os.dup2(self.stdout or nowhere.fileno(), STDOUT)
        os.dup2(self.stderr or nowhere.fileno(), STDERR)
        # A recipe would read PET_* as flags, and start a launcher of its own.
        for name in [name for name in os.environ if name.startswith("PET_")]:
            del os.environ[name]
        os.environ.update({**agent.environment, **self.environment})
        launch = replace(agent.launch, compress=self.compress, local_ranks_filter="0")
        try:
            if agent.host:
                agent.host.enter()
            signal.signal(signal.SIGINT, signal.default_int_handler)
            threading.Thread(target=_stop_when_closed, args=(pipe,), daemon=True).start()
            folder = _ReportingFolder(self.folder, pipe)
            status = run_ranks(
                launch,
                self.command,
                folder,
                compress_script=True,
                end_leftovers=True,
                tunnel=agent.tunnel,
                name=launch.rdzv_id,
            )
            pipe.send(status)
        except (ThinwireError, OSError) as error:
            pipe.send(error)
        except Exception as error:
            pipe.send(ThinwireError(f"the launcher failed: {error!r}"))
        finally:
            self.after_ranks()


class _ReportingFolder(RunFolder):
    """Passes an agent's diagnoses, and its failures to write, on to the parent."""

    def __init__(self, path: Path, pipe: Connection) -> None:
        super().__init__(path, "")
        self._pipe = pipe

    def report(self, diagnosis: Diagnosis, *closing: str, shown: bool = True) -> None:
        if not self._pipe.poll():  # Once it is closed, the only news is our own interruption.
            super().report(diagnosis, shown=False)
            with suppress(OSError):
                self._pipe.send(diagnosis)

    def note_failure(self, error: OSError) -> None:
        with suppress(OSError):
            self._pipe.send(error)


def _stop_when_closed(pipe: Connection) -> None:
    """The launcher passes a first Ctrl-C on to its ranks, and kills them at the second."""
    pipe.poll(None)
    for number in [*[signal.SIGINT] * _INTERRUPTS, signal.SIGKILL]:
        time.sleep(_SECONDS_BETWEEN_INTERRUPTS)
        os.kill(os.getpid(), number)


def _messages(pipes: Sequence[Connection], poll: Callable[[], None]) -> Iterator[object]:
    """An agent sends diagnoses and errors, and last its exit status. None says that it is gone."""
    while True:
        ready = wait(pipes, _POLL_SECONDS)
        try:
            yield from (pipe.recv() for pipe in pipes if pipe in ready)
        except EOFError:
            yield None
        if not ready:
            poll()


def _cause(diagnosis: Diagnosis) -> str:
    finding = diagnosis.findings[0]
    match finding.evidence:
        case [place, error, *_] if place.endswith(":") and diagnosis.rank is not None:
            message = re.sub(r"^thinwire\.errors\.\w+: ", "", error.strip())
            return f"rank {diagnosis.rank}: {message}"
    return ": ".join([finding.headline, *finding.evidence[:1]])


def _raise_if_full(folder: Path, diagnosis: str) -> None:
    """Every later job would fail too."""
    for number in (errno.ENOSPC, errno.EDQUOT):
        if os.strerror(number) in diagnosis and (
            number == errno.EDQUOT or shutil.disk_usage(folder).free < _NEARLY_FULL_BYTES
        ):
            raise OSError(number, os.strerror(number))


def call_on(
    hosts: Sequence[Host], function: Callable[..., Any], *arguments: Any, **environment: str
) -> Any:
    """Call `function` as each rank, and return rank 0's result. Both ways go through JSON.

    What rank 0 prints is shown on standard error, where it cannot mix with results.
    """
    with tempfile.TemporaryDirectory(prefix="thinwire-") as name:
        result = Path(name, "result.json")
        call = json.dumps([function.__module__, function.__name__, arguments])
        command = [sys.executable, "-P", "-u", "-m", __name__, call, str(result)]
        job = HostedJob(command=command, folder=Path(name), environment=environment, stdout=STDERR)
        job.run(agents_on(hosts))
        return json.loads(result.read_text())


if __name__ == "__main__":
    survive_any_encoding()
    module, name, arguments = json.loads(sys.argv[1])
    outcome = getattr(importlib.import_module(module), name)(*arguments)
    if os.environ["RANK"] == "0":
        Path(sys.argv[2]).write_text(json.dumps(outcome))
