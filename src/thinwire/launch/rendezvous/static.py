"""A rendezvous for a fixed number of machines.

Torch's static one reuses its keys, so after a restart it reads stale addresses, and it cannot say
which machine is missing. Here every attempt has keys of its own.
"""

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import RendezvousInfo, RendezvousStoreInfo

from thinwire.diagnose.finding import Diagnosed, Finding, name_ranks
from thinwire.errors import UsageError
from thinwire.launch.config.options import Launch
from thinwire.launch.rendezvous import admission, network
from thinwire.worker.identity import Identity


class StaticRendezvous:
    def __init__(self, launch: Launch, identity: Identity) -> None:
        self._launch = launch
        self._size = launch.machines[1]
        self._attempt = 0
        self._rank = 0
        self._refusals = 0
        self._store: dist.Store = dist.HashStore()
        if self._size > 1:
            self._join(identity)

    def next_rendezvous(self) -> RendezvousInfo:
        self._attempt += 1
        store = dist.PrefixStore(f"attempt-{self._attempt}", self._store)
        store.set(f"present/{self._rank}", "")

        def missing() -> str | None:
            if self._rank == 0:
                self._refusals = admission.take_refusals(self._store, self._refusals)
            absent = [node for node in range(self._size) if not store.check([f"present/{node}"])]
            return name_ranks(absent, "node") if absent else None

        admission.wait_for(self._launch, missing, None, given_up=self.is_closed)
        return RendezvousInfo(store, self._rank, self._size, RendezvousStoreInfo("", 0))

    def is_closed(self) -> bool:
        return self._store.check(["closed"])

    def shutdown(self) -> bool:
        self._store.set("closed", "")
        return True

    def _join(self, identity: Identity) -> None:
        host, port = self._launch.endpoint
        master, asked = network.resolve(host), self._launch.node_rank
        could_host = asked == 0 or (asked is None and network.is_local(master))
        if could_host and (store := admission.serve(self._launch, identity)):
            self._store = store
            return
        if asked == 0:
            raise Diagnosed(Finding.of("port-in-use", [f"port {port} is in use on this machine"]))

        self._store = admission.enter(self._launch, identity)
        candidates = range(1, self._size) if asked is None else [asked]
        free = (rank for rank in candidates if self._store.add(f"claims/{rank}", 1) == 1)
        self._rank = next(free, 0)
        if not self._rank:
            taken = f"all its {self._size} machines" if asked is None else f"a node {asked}"
            raise UsageError(f"the job at {host}:{port} already has {taken}")
