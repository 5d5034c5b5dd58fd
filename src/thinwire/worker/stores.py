"""Serve torch's key-value store on a socket of our own. Torch would listen on every interface."""

import contextlib
import errno
import ipaddress
import socket
from datetime import timedelta
from typing import TYPE_CHECKING

from thinwire.errors import ThinwireError

if TYPE_CHECKING:
    from torch.distributed import TCPStore

_DEBIAN_HOST_ADDRESS = "127.0.1.1"
"""What Debian and Ubuntu resolve a machine's own name to."""


def names_only_loopback(host: str) -> bool:
    """A machine's own name may resolve to loopback too, but others reach it under that name."""
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback and host != _DEBIAN_HOST_ADDRESS
    return "localhost" in host.lower().replace("-", ".").split(".")


def resolve(host: str) -> str:
    """IPv4 first."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def listen(address: str, port: int) -> socket.socket | None:
    """A listening socket, or None if the port is taken. Port 0 picks a free one."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        return socket.create_server((address, port), family=family, backlog=4096)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            return None
        raise ThinwireError(f"cannot listen on port {port}: {error.strerror}") from None


def serve_store(listener: socket.socket, address: str, timeout: timedelta) -> "TCPStore":
    """`address` is one at which this process can reach the listener."""
    from torch.distributed import TCPStore  # The rest of this module serves without torch.

    return TCPStore(
        address,
        listener.getsockname()[1],
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )
