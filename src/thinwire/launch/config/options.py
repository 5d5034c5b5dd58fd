"""The flags that say where and how a job runs. They keep torchrun's names."""

import os
import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import arg

from thinwire.errors import UsageError
from thinwire.health.readings import WARNINGS
from thinwire.tunnel.keys import asks_for_no_encryption
from thinwire.worker.schedulers import is_kubeflow_pod, scheduled_place

STATIC_PORT = 29500
C10D_PORT = 29400
MAX_RANKS_PER_MACHINE = 256
_RETURN_SECONDS = 3600
_SCHEDULED = ("SLURM_JOB_ID", "OMPI_COMM_WORLD_SIZE", "PET_NNODES")


@dataclass(frozen=True, kw_only=True)
class Launch:
    """Where the job runs.

    These are the flags of `thinwire run`. Derive your own options from it, and see `relaunch`.
    """

    nproc_per_node: Annotated[str, arg(aliases=["-n"], metavar="WORKERS")] = "1"
    """Ranks on this machine: a number, or one for each `gpu` or `cpu`, or `auto`."""
    compress: Annotated[str | None, arg(metavar="SPEC")] = None
    """How to compress gradients, such as int4 or dgc:density=0.001. See `thinwire methods`."""
    run_dir: Annotated[Path | None, arg(aliases=["--log-dir"], metavar="DIR")] = None
    """For logs, stacks and diagnosis.json: by default in thinwire-runs/, kept if needed."""
    hang_timeout: Annotated[float | None, arg(metavar="SECONDS")] = None
    """End the job when no rank has done any work for this long."""
    hang_warning: Annotated[float, arg(metavar="SECONDS")] = 120
    """Report a hang after this long, and let the job go on."""
    silence: Annotated[str, arg(metavar="ID,...")] = ""
    """Warnings not to look for, such as slow-rank, or `all`. THINWIRE_SILENCE adds to them."""
    max_restarts: int = 0
    """How many times to start all ranks again after a failure."""
    nnodes: Annotated[str, arg(metavar="N|MIN:MAX")] = "1"
    """Machines in the job. With a range, it goes on without those that are lost."""
    keep_going: bool = False
    """Let machines leave and join while the other ranks train on, without a restart."""
    master_addr: Annotated[str | None, arg(metavar="HOST")] = None
    """The machine where the others meet."""
    master_port: Annotated[int | None, arg(metavar="PORT")] = None
    """Its port: by default 29500, or any free one for a job on one machine."""
    node_rank: Annotated[int | None, arg(metavar="INT")] = None
    """This machine's number. By default the master is 0, and the rest count on as they arrive."""
    local_addr: Annotated[str | None, arg(metavar="ADDRESS")] = None
    """This machine's address for gradients: by default, the one that routes to the others."""
    key_file: Annotated[Path | None, arg(metavar="FILE")] = None
    """The secret that all machines share: by default, THINWIRE_KEY or ~/.config/thinwire/key."""
    unencrypted: bool = False
    """Let ranks connect directly, on any port, with no key or encryption: for a private fabric."""
    rdzv_endpoint: Annotated[str | None, arg(metavar="HOST[:PORT]")] = None
    """--master-addr and --master-port in one."""
    rdzv_backend: Literal["static", "c10d"] = "static"
    """`static` fixes the machines; `c10d` lets them come and go, as a range does."""
    rdzv_id: str = "none"
    """The job's name, the same on every machine. With one, their commands may differ."""
    rdzv_conf: Annotated[str, arg(metavar="KEY=VALUE,...")] = ""
    """Seconds to wait: join_timeout for other machines (600), restart_timeout for a lost one."""
    standalone: bool = False
    """Run on this machine alone, whatever the flags above say."""
    monitor_interval: float = 0.1
    """Seconds between checks on the ranks."""
    redirects: Annotated[str, arg(aliases=["-r"], metavar="0..3")] = "0"
    """Only log, and do not show, 1 stdout, 2 stderr or 3 both; or by rank, as in 0:1,1:3."""
    tee: Annotated[str, arg(aliases=["-t"], metavar="0..3")] = "0"
    """Put the rank before each line of these streams."""
    local_ranks_filter: Annotated[str, arg(metavar="RANK,...")] = ""
    """Show the output of these local ranks only."""
    role: str = "default"
    """The name that --tee puts before a rank."""

    def check(self) -> None:
        """Raise a `UsageError` that names the first wrong flag."""
        launch_flags(self)._check_flags()

    def _check_flags(self) -> None:
        workers = self.nproc_per_node
        _require(
            isinstance(workers, str), f"nproc_per_node takes text, such as '2'; got {workers!r}"
        )
        counted = workers.isdecimal() and 0 < int(workers) <= MAX_RANKS_PER_MACHINE
        _require(
            counted or workers in ("auto", "cpu", "gpu"),
            f"-n takes a number from 1 to {MAX_RANKS_PER_MACHINE}, or auto, cpu or gpu; "
            f"got {workers!r}",
        )
        for name in filter(None, self.silence.split(",")):
            choices = f"all, {', '.join(WARNINGS)}"
            _require(name in ("all", *WARNINGS), f"--silence takes {choices}; got {name!r}")
        _require(self.max_restarts >= 0, "--max-restarts must be 0 or more")
        for flag, seconds in (("timeout", self.hang_timeout), ("warning", self.hang_warning)):
            _require(seconds is None or seconds >= 1, f"--hang-{flag} must be 1 second or more")
        _require(0 < self.monitor_interval <= 3600, "--monitor-interval must be in (0, 3600]")
        _require(0 <= (self.master_port or 0) < 2**16, "--master-port must be from 0 to 65535")
        for flag, streams in (("--redirects", self.redirects), ("--tee", self.tee)):
            valid = re.fullmatch(r"[0-3]|\d+:[0-3](,\d+:[0-3])*", streams)
            _require(valid, f"{flag} takes 0, 1, 2, 3 or a list such as 0:1,1:3; got {streams!r}")
        ranks = self.local_ranks_filter
        valid = re.fullmatch(r"(\d+(,\d+)*)?", ranks)
        _require(valid, f"--local-ranks-filter takes a list such as 0,1; got {ranks!r}")
        most = self.machines[1]
        _require(
            self.standalone or self.is_elastic or 0 <= (self.node_rank or 0) < most,
            f"--node-rank must be from 0 to {most - 1}, since --nnodes is {self.nnodes}",
        )
        _require(
            most == 1 or self.master_addr or self.rdzv_endpoint,
            f"--nnodes {self.nnodes} needs --master-addr: the address of the machine where the "
            "others meet, the same on all of them",
        )
        _require(
            most > 1 or not self.keep_going,
            "--keep-going is for several machines; give --nnodes MIN:MAX, such as 2:4",
        )
        _require(self.join_timeout > 0, "--rdzv-conf: join_timeout must be above 0")
        _require(self.restart_timeout > 0, "--rdzv-conf: restart_timeout must be above 0")
        _require(self.last_call_timeout >= 0, "--rdzv-conf: last_call_timeout must be 0 or more")
        _require(self.read_timeout > 0, "--rdzv-conf: read_timeout must be above 0")

    @property
    def hang_patience(self) -> float:
        """Seconds without work before a hang is first reported."""
        return min(self.hang_warning, self.hang_timeout or self.hang_warning)

    @property
    def machines(self) -> tuple[int, int]:
        """The fewest and the most."""
        match = re.fullmatch(r"(\d+)(?::(\d+))?", self.nnodes)
        fewest, most = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
        _require(0 < fewest <= most, f"--nnodes takes N or MIN:MAX, from 1; got {self.nnodes!r}")
        return (1, 1) if self.standalone else (fewest, most)

    @property
    def is_elastic(self) -> bool:
        fewest, most = self.machines
        return most > 1 and (self.rdzv_backend == "c10d" or fewest < most or self.keep_going)

    @property
    def is_unencrypted(self) -> bool:
        return self.unencrypted or asks_for_no_encryption()

    @property
    def endpoint(self) -> tuple[str, int]:
        """Where several machines meet."""
        port = self.master_port or (C10D_PORT if self.rdzv_backend == "c10d" else STATIC_PORT)
        if not self.rdzv_endpoint:
            return self.master_addr or "localhost", port
        match = re.fullmatch(r"(?:\[([^\]]+)\]|([^:\s]+))(?::(\d{1,5}))?", self.rdzv_endpoint)
        if not match or not 0 < int(match[3] or port) < 2**16:
            raise UsageError(
                "--rdzv-endpoint takes HOST or HOST:PORT, with a port from 1 to 65535; "
                f"got {self.rdzv_endpoint!r}"
            )
        return match[1] or match[2], int(match[3] or port)

    @property
    def rendezvous_settings(self) -> dict[str, str]:
        pairs = [setting.partition("=") for setting in self.rdzv_conf.split(",") if setting]
        valid = all(key and value for key, _, value in pairs)
        _require(valid, f"--rdzv-conf takes KEY=VALUE,KEY=VALUE; got {self.rdzv_conf!r}")
        return {key.strip(): value.strip() for key, _, value in pairs}

    @property
    def join_timeout(self) -> int:
        return self._seconds("join_timeout", self.rendezvous_settings.get("timeout", "600"))

    @property
    def restart_timeout(self) -> int:
        """For the machines to meet again, and so for a lost one to come back."""
        is_chosen = self.rendezvous_settings.keys() & {"join_timeout", "timeout"}
        return self._seconds(
            "restart_timeout", str(self.join_timeout if is_chosen else _RETURN_SECONDS)
        )

    @property
    def awaits_lost_machines(self) -> bool:
        """A scheduler does not bring a task back, so waiting would only waste the allocation."""
        return "restart_timeout" in self.rendezvous_settings or not any(
            map(os.environ.get, _SCHEDULED)
        )

    @property
    def last_call_timeout(self) -> int:
        """For more machines than the fewest, when an elastic job first meets."""
        return self._seconds("last_call_timeout", "30")

    @property
    def read_timeout(self) -> int:
        """For one answer from the store where machines meet."""
        return self._seconds("read_timeout", str(max(self.join_timeout, 60)))

    def _seconds(self, setting: str, default: str) -> int:
        seconds = self.rendezvous_settings.get(setting, default)
        _require(seconds.isdecimal(), f"--rdzv-conf: {seconds!r} is not a whole number of seconds")
        return int(seconds)


def launch_flags(options: Launch) -> Launch:
    """Without a subclass's own flags, which may have the name of a property, such as `endpoint`."""
    return Launch(**{field.name: getattr(options, field.name) for field in fields(Launch)})


def inside_a_job(launch: Launch) -> bool:
    """Whether a launcher or a scheduler has started this process as one of its ranks."""
    if is_kubeflow_pod():
        return False
    if place := scheduled_place():
        # With --nnodes, each task is one machine's launcher.
        return place.world_size > 1 and launch.machines[1] == 1
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def _require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)
