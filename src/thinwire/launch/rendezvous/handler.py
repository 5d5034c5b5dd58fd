"""Each attempt's rendezvous: who takes part, over which interface, and through which store."""

import contextlib
import json
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import (
    RendezvousError,
    RendezvousHandler,
    RendezvousInfo,
    RendezvousStoreInfo,
)
from torch.distributed.elastic.utils.store import barrier as store_barrier

from thinwire.diagnose.finding import Diagnosed, Finding
from thinwire.launch.config.options import Launch
from thinwire.launch.rendezvous import admission, network
from thinwire.launch.rendezvous.elastic import elastic_membership
from thinwire.launch.rendezvous.nodes import Node, compare_nodes, describe_node, unreachable_nodes
from thinwire.launch.rendezvous.static import StaticRendezvous
from thinwire.worker.identity import Identity
from thinwire.worker.stores import serve_store


class Rendezvous(RendezvousHandler):
    """Leaves membership to the static rendezvous or to c10d, and gives the ranks a fresh store."""

    def __init__(self, launch: Launch, next_attempt: Callable[[], int], identity: Identity) -> None:
        """Only machines that agree on `identity` meet."""
        self._launch, self._next_attempt = launch, next_attempt
        self._route, self._chosen_address = _own_addresses(launch)
        self._address = self._chosen_address or self._route
        self._members: RendezvousHandler | StaticRendezvous
        if launch.is_elastic:
            self._members = _c10d(launch, self._address, identity)
        else:
            self._members = StaticRendezvous(launch, identity)
        self._ranks_store: dist.Store | None = None
        self.interface = network.interface_with(self._address)
        """The one that reaches the other machines."""
        self.nodes: list[Node] = []
        self.warnings: list[Finding] = []
        """How the machines differ."""

    @property
    def use_agent_store(self) -> bool:
        return True

    def next_rendezvous(self) -> RendezvousInfo:
        self._ranks_store = None
        info = self._members.next_rendezvous()
        store = dist.PrefixStore("thinwire", info.store)
        self.nodes = self._describe_nodes(store, info)
        if info.rank == 0:
            store.set("ranks-store", f"{self._address} {self._serve_ranks()}")
        address, port = store.get("ranks-store").decode().split()
        place = RendezvousStoreInfo(address, int(port))
        return RendezvousInfo(info.store, info.rank, info.world_size, place)

    def _describe_nodes(self, store: dist.Store, info: RendezvousInfo) -> list[Node]:
        def gather(topic: str, own: Any) -> list[Any]:
            store.set(f"{topic}/{info.rank}", json.dumps(own))
            return [json.loads(store.get(f"{topic}/{node}")) for node in range(info.world_size)]

        # The master's own name may resolve to loopback, which tells it nothing about routes.
        remote = [each for each in gather("route", self._route) if not network.is_loopback(each)]
        if remote and network.is_loopback(self._route):
            self._route = network.address_towards(remote[0])
        self._address = self._chosen_address or self._route
        self.interface = network.interface_with(self._address)
        own = describe_node(self._launch, self._address, self._route, self._next_attempt())
        nodes = [Node(**facts) for facts in gather("node", vars(own))]
        unreachable = unreachable_nodes(nodes, info.rank, self._launch.endpoint[1])
        self.warnings = list(compare_nodes(nodes, gather("unreachable", unreachable)))
        if errors := [finding for finding in self.warnings if finding.severity == "error"]:
            with contextlib.suppress(dist.DistError):  # All read before the master leaves.
                store_barrier(store, info.world_size, "disagreed", 5)
            raise Diagnosed(errors[0])
        return nodes

    def _serve_ranks(self) -> int:
        alone = self._launch.machines[1] == 1
        port = (self._launch.master_port or 0) if alone else 0
        listener = network.listen(self._address, port)
        if listener is None:
            fix = "leave out --master-port, to get a free one"
            raise Diagnosed(Finding.of("port-in-use", [f"port {port} is in use"], fix=fix))
        patience = timedelta(seconds=self._launch.read_timeout)
        self._ranks_store = store = serve_store(listener, self._address, patience)
        return store.port

    def num_nodes_waiting(self) -> int:
        return 0  # Over a cut link, asking would block. The supervisor asks, in a thread.

    def has_newcomers(self) -> bool:
        members = self._members
        return isinstance(members, RendezvousHandler) and members.num_nodes_waiting() > 0

    def is_closed(self) -> bool:
        return self._members.is_closed()

    def set_closed(self) -> None:
        self.shutdown()

    def shutdown(self) -> bool:
        with contextlib.suppress(dist.DistError, RendezvousError):  # The master may have left.
            return self._members.shutdown()
        return False

    def get_backend(self) -> str:
        return "c10d" if self._launch.is_elastic else "static"

    def get_run_id(self) -> str:
        return self._launch.rdzv_id


def _own_addresses(launch: Launch) -> tuple[str, str | None]:
    """The one that routes to the master, and the one that the user chose, if any."""
    if launch.machines[1] == 1:
        return network.LOOPBACK, None
    if os.environ.get("PET_NNODES"):  # A pod's name appears only once that pod has started.
        network.await_name(launch.endpoint[0], launch.join_timeout)
    route = network.address_towards(network.resolve(launch.endpoint[0]))
    return route, network.resolve(launch.local_addr) if launch.local_addr else None


def _c10d(launch: Launch, address: str, identity: Identity) -> RendezvousHandler:
    # Torch guesses the host from its name alone, and misses one that is given by address.
    could_host = network.is_local(network.resolve(launch.endpoint[0]))
    if (chosen := launch.rendezvous_settings.get("is_host")) is not None:
        could_host = chosen.lower() in ("1", "true", "t", "yes", "y")
    store = admission.serve(launch, identity) if could_host else None
    return elastic_membership(launch, store or admission.enter(launch, identity), address)
