"""Run one rank on each host, and leave none behind."""

import importlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from thinwire.basics.cores import threads_for_each
from thinwire.bench.links import Host
from thinwire.errors import ThinwireError
from thinwire.launch import network
from thinwire.terminal import survive_any_encoding


def call_on(
    hosts: Sequence[Host],
    function: Callable[..., Any],
    *arguments: Any,
    environment: Mapping[str, str] | None = None,
) -> Any:
    """Call `function` as each rank, and return rank 0's result. Both ways go through JSON."""
    with tempfile.TemporaryDirectory(prefix="thinwire-") as folder:
        result = Path(folder, "result.json")
        call = json.dumps([function.__module__, function.__name__, arguments])
        command = [sys.executable, "-P", "-u", "-m", __name__, call, str(result)]
        _run_on(hosts, command, environment or {})
        return json.loads(result.read_text())


def free_port() -> int:
    listener = network.listen(network.LOOPBACK, 0)
    assert listener
    with listener:
        return listener.getsockname()[1]


def _run_on(hosts: Sequence[Host], command: Sequence[str], environment: Mapping[str, str]) -> None:
    shared = {
        "OMP_NUM_THREADS": str(threads_for_each(len(hosts))),
        **os.environ,
        "MASTER_ADDR": hosts[0].address,
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": str(len(hosts)),
        "CUDA_VISIBLE_DEVICES": "",
        **environment,
    }
    die_with_us = ["setpriv", "--pdeathsig", "KILL"] if shutil.which("setpriv") else []
    with ExitStack() as stack:
        ranks = []
        for rank, host in enumerate(hosts):
            own = {"RANK": str(rank), "GLOO_SOCKET_IFNAME": host.interface}
            errors = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            process = subprocess.Popen(
                [*host.prefix, *die_with_us, *command], env=shared | own, stderr=errors
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            ranks.append((process, errors))
        running = True
        while running:
            time.sleep(0.05)
            codes = [process.poll() for process, _ in ranks]
            running = None in codes
            for rank, (code, (_, errors)) in enumerate(zip(codes, ranks, strict=True)):
                if code:
                    errors.seek(0)
                    last = "".join(errors.readlines()[-12:]).rstrip()
                    raise ThinwireError(f"rank {rank} ended with status {code}:\n{last}")


if __name__ == "__main__":
    survive_any_encoding()
    module, name, arguments = json.loads(sys.argv[1])
    outcome = getattr(importlib.import_module(module), name)(*arguments)
    if os.environ["RANK"] == "0":
        Path(sys.argv[2]).write_text(json.dumps(outcome))
