"""Each attempt's rendezvous: who takes part, over which interface, and through which store."""

import contextlib
import os
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    RendezvousInfo,
    RendezvousParameters,
    RendezvousStoreInfo,
)
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler
from torch.distributed.elastic.utils.store import barrier as store_barrier

from thinwire.errors import ThinwireError, UsageError
from thinwire.launch import network
from thinwire.launch.options import Launch
from thinwire.launch.roster import Roster, serve_store
from thinwire.sync.spec import parse_method


class Meeting(RendezvousHandler):
    """Leaves membership to a fixed roster or to c10d, and gives the ranks a fresh store."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._address = _own_address(launch)
        self._members = _c10d(launch, self._address) if launch.is_elastic else Roster(launch)
        self._ranks_store: dist.Store | None = None
        self.interface = network.interface_with(self._address)
        """The interface that reaches the other machines."""

    @property
    def use_agent_store(self) -> bool:
        return True

    def next_rendezvous(self) -> RendezvousInfo:
        self._ranks_store = None
        info = self._members.next_rendezvous()
        store = dist.PrefixStore("thinwire", info.store)
        store.set(f"address/{info.rank}", self._address)
        self._require_one_spec(store, info)
        addresses = (store.get(f"address/{node}").decode() for node in range(info.world_size))
        remote = next((each for each in addresses if not network.is_loopback(each)), None)
        if remote and network.is_loopback(self._address):
            # The master's own name may resolve to loopback, which tells it nothing about routes.
            self._address = network.address_towards(remote)
            self.interface = network.interface_with(self._address)
        if info.rank == 0:
            store.set("ranks-store", f"{self._address} {self._serve_ranks()}")
        address, port = store.get("ranks-store").decode().split()
        place = RendezvousStoreInfo(address, int(port))
        return RendezvousInfo(info.store, info.rank, info.world_size, place)

    def _require_one_spec(self, store: dist.Store, info: RendezvousInfo) -> None:
        spec = self._launch.compress
        store.set(f"spec/{info.rank}", "no --compress" if spec is None else str(parse_method(spec)))
        specs = [store.get(f"spec/{node}").decode() for node in range(info.world_size)]
        if len(set(specs)) > 1:
            with contextlib.suppress(dist.DistError):  # All read before the master leaves.
                store_barrier(store, info.world_size, "disagreed", 5)
            lines = "".join(f"\n  node {node}: {spec}" for node, spec in enumerate(specs))
            raise UsageError(f"machines disagree on --compress, which must be the same:{lines}")

    def _serve_ranks(self) -> int:
        alone = self._launch.machines[1] == 1
        port = (self._launch.master_port or 0) if alone else 0
        listener = network.listen(self._address, port)
        if listener is None:
            raise ThinwireError(f"port {port} is in use; leave out --master-port to get a free one")
        self._ranks_store = store = serve_store(listener, self._address)
        return store.port

    def num_nodes_waiting(self) -> int:
        return self._members.num_nodes_waiting()

    def is_closed(self) -> bool:
        return self._members.is_closed()

    def set_closed(self) -> None:
        self._members.set_closed()

    def shutdown(self) -> bool:
        with contextlib.suppress(dist.DistError):  # The master may have left first.
            return self._members.shutdown()
        return False

    def get_backend(self) -> str:
        return self._members.get_backend()

    def get_run_id(self) -> str:
        return self._members.get_run_id()


def _own_address(launch: Launch) -> str:
    if launch.machines[1] == 1:
        return network.LOOPBACK
    if launch.local_addr:
        address = network.resolve(launch.local_addr)
        network.interface_with(address)
        return address
    return network.address_towards(network.resolve(launch.endpoint[0]))


def _c10d(launch: Launch, address: str) -> RendezvousHandler:
    host, port = launch.endpoint
    master = network.resolve(host)
    # Torch guesses the host from its name alone, and misses one that is given by address.
    probe = network.is_local(master) and network.listen(network.any_address_like(master), port)
    if probe:
        probe.close()
    settings: dict[str, Any] = {
        "is_host": str(bool(probe)),
        "join_timeout": str(launch.join_timeout),
    }
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    endpoint = f"[{master}]:{port}" if ":" in master else f"{master}:{port}"
    settings |= launch.rendezvous_settings
    return get_rendezvous_handler(
        RendezvousParameters(
            "c10d", endpoint, launch.rdzv_id, *launch.machines, local_addr=address, **settings
        )
    )
