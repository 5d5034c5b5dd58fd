"""A rendezvous for a fixed number of machines.

Torch's static one reuses its keys, so after a restart it reads stale addresses, and it cannot say
which machine is missing. Here every attempt has keys of its own.
"""

import contextlib
import socket
import time
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    RendezvousInfo,
    RendezvousStoreInfo,
)

from thinwire.diagnose.finding import Diagnosed, Finding, name_ranks
from thinwire.errors import UsageError
from thinwire.launch import network
from thinwire.launch.options import Launch
from thinwire.terminal import say

_QUIET_SECONDS = 5


def serve_store(listener: socket.socket, address: str) -> dist.TCPStore:
    """A store on our own socket. Torch would listen on every interface, and race for the port."""
    port = listener.getsockname()[1]
    return dist.TCPStore(
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


class Roster(RendezvousHandler):
    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._size = launch.machines[1]
        self._attempt = 0
        self._rank = 0
        self._store: dist.Store = dist.HashStore()
        if self._size > 1:
            self._join()

    def next_rendezvous(self) -> RendezvousInfo:
        self._attempt += 1
        store = dist.PrefixStore(f"attempt-{self._attempt}", self._store)
        store.set(f"present/{self._rank}", "")

        def missing() -> str | None:
            absent = [node for node in range(self._size) if not store.check([f"present/{node}"])]
            return name_ranks(absent, "node") if absent else None

        self._wait_for(missing, None, given_up=self.is_closed)
        return RendezvousInfo(store, self._rank, self._size, RendezvousStoreInfo("", 0))

    def num_nodes_waiting(self) -> int:
        return 0  # The supervisors restart all machines together.

    def is_closed(self) -> bool:
        return self._store.check(["closed"])

    def set_closed(self) -> None:
        self._store.set("closed", "")

    def shutdown(self) -> bool:
        self.set_closed()
        return True

    def get_backend(self) -> str:
        return "static"

    def get_run_id(self) -> str:
        return self._launch.rdzv_id

    def _join(self) -> None:
        host, port = self._launch.endpoint
        master, asked = network.resolve(host), self._launch.node_rank
        could_host = asked == 0 or (asked is None and network.is_local(master))
        listener = network.listen(network.any_address_like(master), port) if could_host else None
        if listener:
            self._store = serve_store(listener, network.address_towards(master))
            self._store.set("job", self._describe_job())
            return
        if asked == 0:
            raise Diagnosed(Finding.of("port-in-use", [f"port {port} is in use on this machine"]))

        network.address_towards(master)
        self._wait_for(
            lambda: None if network.accepts_connections(master, port) else f"{host}:{port}",
            "check that the job has started there, and that no firewall blocks the port",
        )
        patience = timedelta(seconds=self._launch.join_timeout)
        self._store = dist.TCPStore(master, port, timeout=patience)
        if (theirs := self._store.get("job").decode()) != self._describe_job():
            raise UsageError(f"node 0 runs with {theirs}, but this one with {self._describe_job()}")
        candidates = range(1, self._size) if asked is None else [asked]
        free = (rank for rank in candidates if self._store.add(f"claims/{rank}", 1) == 1)
        self._rank = next(free, 0)
        if not self._rank:
            taken = f"all its {self._size} machines" if asked is None else f"a node {asked}"
            raise UsageError(f"the job at {host}:{port} already has {taken}")

    def _describe_job(self) -> str:
        return f"--nnodes {self._size} --rdzv-id {self._launch.rdzv_id}"

    def _wait_for(
        self,
        missing: Callable[[], str | None],
        fix: str | None,
        given_up: Callable[[], bool] = bool,
    ) -> None:
        start, announced, awaited = time.monotonic(), False, None
        # The master leaves when its own wait ends, and the others should blame the same machine.
        with contextlib.suppress(dist.DistError):
            while awaited := missing():
                waited = time.monotonic() - start
                if waited > self._launch.join_timeout or given_up():
                    break
                if waited > _QUIET_SECONDS and not announced:
                    say(f"waiting for {awaited}, for up to {self._launch.join_timeout} s")
                    announced = True
                time.sleep(0.05)
            else:
                return
        seen = [f"no word from {awaited or 'node 0'} after {time.monotonic() - start:.0f} s"]
        headline = f"{awaited or 'node 0'} did not join the job"
        raise Diagnosed(Finding.of("rendezvous-timeout", seen, headline=headline, fix=fix))
