"""Start this machine's ranks through torch elastic, and wait for them."""

import logging
import os
import signal
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.elastic.agent.server import RunResult, WorkerGroup, WorkerSpec
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException, Std
from torch.distributed.elastic.rendezvous import RendezvousError

from thinwire.errors import ThinwireError, UsageError
from thinwire.launch.bootstrap import ATTEMPT_VARIABLE
from thinwire.launch.cores import threads_for_each, usable_cores
from thinwire.launch.meeting import Meeting
from thinwire.launch.options import Launch
from thinwire.terminal import say


def run_ranks(launch: Launch, command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Run `command` once for each local rank. Return the job's exit status."""
    ranks = local_ranks(launch)
    os.environ.update(environment)
    os.environ.setdefault("OMP_NUM_THREADS", str(threads_for_each(ranks)))
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    try:
        with tempfile.TemporaryDirectory(prefix="thinwire-") as scratch:
            result = _run_agent(launch, ranks, command, _logs(launch, scratch))
    except SignalException as stop:
        return 128 + stop.sigval
    except (RendezvousError, dist.DistError) as error:
        host, port = launch.endpoint
        detail = str(error.__cause__ or error).partition("\n")[0] or type(error).__name__
        raise ThinwireError(
            f"lost touch with the job at {host}:{port} ({detail}); see that machine's output"
        ) from None
    if result is None or not result.is_failed():
        return 0
    say(_describe_failure(result), "error")
    status = _first_failure(result)[1]
    return status if status > 0 else 128 - status


def local_ranks(launch: Launch) -> int:
    choice = launch.nproc_per_node
    if choice.isdecimal():
        return int(choice)
    gpus = torch.cuda.device_count() if choice != "cpu" else 0
    if choice == "gpu" and not gpus:
        raise UsageError("-n gpu, but torch finds no GPU here; give a number of ranks, or cpu")
    return gpus or usable_cores()


def _run_agent(
    launch: Launch, ranks: int, command: Sequence[str], logs: DefaultLogsSpecs
) -> RunResult | None:
    meeting = Meeting(launch)
    spec = WorkerSpec(
        role=launch.role,
        local_world_size=ranks,
        rdzv_handler=meeting,
        entrypoint=command[0],
        # Elastic treats arguments as templates, and would turn "$$" into "$".
        args=tuple(argument.replace("$", "$$") for argument in command[1:]),
        max_restarts=launch.max_restarts,
        monitor_interval=launch.monitor_interval,
    )
    try:
        result = _Agent(spec, logs, meeting).run()
    except SignalException:
        raise  # An elastic job goes on without this machine, so its rendezvous stays open.
    except Exception:
        meeting.shutdown()
        raise
    meeting.shutdown()
    return result


class _Agent(LocalElasticAgent):
    def __init__(self, spec: WorkerSpec, logs: DefaultLogsSpecs, meeting: Meeting) -> None:
        super().__init__(spec, logs)
        self._meeting = meeting
        self._attempt = 0
        self._latest: RunResult | None = None
        variables = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
        self._interface_variables = [name for name in variables if not os.environ.get(name)]

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        os.environ[ATTEMPT_VARIABLE] = str(self._attempt)
        self._attempt += 1
        for name in self._interface_variables:
            # To NCCL a bare name is a prefix, so eth1 would also select eth10.
            exact = "=" if name.startswith("NCCL") else ""
            os.environ[name] = exact + self._meeting.interface
        return super()._start_workers(worker_group)

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        self._latest = super()._monitor_workers(worker_group)
        return self._latest

    def _restart_workers(self, worker_group: WorkerGroup) -> None:
        if self._latest and self._latest.is_failed():
            allowed = worker_group.spec.max_restarts
            count = f"restart {allowed - self._remaining_restarts} of {allowed}"
            say(f"{_describe_failure(self._latest)}; starting again ({count})", "warning")
        else:
            say("another machine has restarted or joined; starting again", "warning")
        super()._restart_workers(worker_group)


def _logs(launch: Launch, scratch: str) -> DefaultLogsSpecs:
    shown = {int(rank) for rank in launch.local_ranks_filter.split(",") if rank}
    folder = launch.log_dir
    if folder is None and (launch.redirects, launch.tee) != ("0", "0"):
        say(f"the ranks' output goes to {(kept := tempfile.mkdtemp(prefix='thinwire-logs-'))}")
        scratch = kept
    elif folder is not None:
        folder.mkdir(parents=True, exist_ok=True)
    return DefaultLogsSpecs(
        log_dir=str(folder or scratch),
        redirects=Std.from_str(launch.redirects),
        tee=Std.from_str(launch.tee),
        local_ranks_filter=shown or None,
    )


def _first_failure(result: RunResult) -> tuple[int, int]:
    """A rank and its exit code. Ranks that the agent itself stopped come last."""
    codes = [(rank, failure.exitcode) for rank, failure in result.failures.items()]
    return min(codes, key=lambda pair: (pair[1] == -signal.SIGTERM, pair[1] > 0), default=(0, 1))


def _describe_failure(result: RunResult) -> str:
    rank, code = _first_failure(result)
    if code > 0:
        return f"rank {rank} exited with status {code}"
    return f"rank {rank} was killed by signal {-code} ({signal.strsignal(-code)})"
