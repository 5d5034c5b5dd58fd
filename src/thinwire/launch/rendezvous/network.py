"""Which address and interface reach a peer.

Left alone, gloo listens on whatever the host name resolves to, which on Debian and Ubuntu is
127.0.1.1, and NCCL takes the first interface that it likes, which is often Docker's.
"""

import contextlib
import ipaddress
import itertools
import socket
import time

import psutil

from thinwire.errors import ThinwireError, UsageError
from thinwire.terminal import say
from thinwire.worker import stores
from thinwire.worker.stores import listen as listen

LOOPBACK = "127.0.0.1"


def resolve(host: str) -> str:
    try:
        return stores.resolve(host)
    except (OSError, UnicodeError) as error:
        raise UsageError(
            f"the name {host!r} does not resolve on this machine ({error}); use its IP address"
        ) from None


def await_name(host: str, patience: float) -> None:
    """Return when it resolves, or when it is time for `resolve` to say that it does not."""
    deadline = time.monotonic() + patience
    for attempt in itertools.count():
        with contextlib.suppress(UsageError):
            resolve(host)
            return
        if time.monotonic() > deadline:
            return
        if not attempt:
            say(f"waiting up to {patience:g} s for the name {host!r} to resolve")
        time.sleep(min(0.1 * attempt, 2))


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def is_local(address: str) -> bool:
    return is_loopback(address) or address in _interfaces()


def address_towards(peer: str) -> str:
    """This machine's address on the route to `peer`. Connecting a UDP socket sends nothing."""
    family = socket.AF_INET6 if ":" in peer else socket.AF_INET
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((peer, 9))
            return str(probe.getsockname()[0])
    except OSError as error:
        raise ThinwireError(
            f"this machine has no route to {peer} ({error.strerror}); check the address, and "
            "that the network is up"
        ) from None


def interface_with(address: str) -> str:
    interfaces = _interfaces()
    if name := interfaces.get(LOOPBACK if is_loopback(address) else address):
        return name
    choices = ", ".join(f"{each} ({name})" for each, name in interfaces.items() if "%" not in each)
    raise UsageError(f"{address} is not an address of this machine; choose from: {choices}")


def can_reach(address: str, port: int, *, must_accept: bool = False) -> bool:
    """A refusal is an answer too, unless it `must_accept`."""
    try:
        socket.create_connection((address, port), timeout=3).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError) and not must_accept
    return True


def address_of(interface: str) -> str | None:
    """IPv4 first, as gloo chooses."""
    addresses = (address for address, name in _interfaces().items() if name == interface)
    return min(addresses, key=lambda address: ":" in address, default=None)


def _interfaces() -> dict[str, str]:
    return {
        entry.address: name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    }
