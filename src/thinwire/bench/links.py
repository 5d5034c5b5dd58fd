"""Hosts in network namespaces, joined through a switch by links of a chosen speed.

The namespaces have no names. Each lives as long as a `cat` that reads a pipe from this process,
so however this process ends, the kernel removes them with everything in them.
"""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from thinwire.errors import ThinwireError, UsageError
from thinwire.launch import network

MAX_HOSTS = 64

_UNITS = {"kbit": 10**3, "mbit": 10**6, "gbit": 10**9}
_PACKAGES = {"unshare": "util-linux", "nsenter": "util-linux", "ip": "iproute2", "tc": "iproute2"}


class CannotEmulate(ThinwireError):
    """This system offers no network namespaces, or no traffic shaping in them."""


@dataclass(frozen=True)
class Host:
    address: str
    interface: str
    prefix: tuple[str, ...] = ()
    """Put this before a command to run it on the host."""
    holder: int | None = None
    """The process that keeps the namespace alive."""

    def bytes_sent(self) -> int | None:
        """What has left through the interface, headers included. Loopback cannot tell."""
        if self.holder is None:
            return None
        table = Path(f"/proc/{self.holder}/net/dev").read_text()
        return int(table.partition(f"{self.interface}:")[2].split()[8])


def parse_rate(text: str) -> int:
    """Bits a second, from a speed written as tc writes it."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmg]bit)(?:/s)?", text.strip().lower())
    rate = float(match[1]) * _UNITS[match[2]] if match else 0
    if not 10**5 <= rate <= 10**11:
        raise UsageError(
            f"--link takes a speed from 100kbit to 100gbit, such as 100mbit or 1gbit; got {text!r}"
        )
    return round(rate)


def on_loopback(count: int) -> list[Host]:
    return [Host(network.LOOPBACK, network.interface_with(network.LOOPBACK))] * count


@contextmanager
def emulated(count: int, rate: int | None) -> Iterator[list[Host]]:
    """`count` hosts, each with a full-duplex link of `rate` bits a second, or an unshaped one."""
    with ExitStack() as stack:
        try:
            switch, entry = _hold(stack, [_tool("unshare"), "--map-root-user", "--net"]), ["--user"]
        except CannotEmulate:
            if os.geteuid():
                raise
            switch, entry = _hold(stack, [_tool("unshare"), "--net"]), []

        def inside(holder: int) -> tuple[str, ...]:
            keep = "--preserve-credentials"
            return (_tool("nsenter"), "--target", str(holder), *entry, "--net", keep, "--")

        _configure(inside(switch), "ip", "link add switch type bridge", "link set switch up")
        hosts = []
        for number in range(1, count + 1):
            holder = _hold(stack, [*inside(switch), _tool("unshare"), "--net"])
            host, port = Host(f"10.77.0.{number}", "eth0", inside(holder), holder), f"port{number}"
            _configure(
                inside(switch),
                "ip",
                f"link add {port} type veth peer name eth0 netns {holder}",
                f"link set {port} master switch up",
            )
            address = f"address add {host.address}/24 dev eth0"
            _configure(host.prefix, "ip", address, "link set eth0 up", "link set lo up")
            if rate:
                _shape(host.prefix, "eth0", rate)
            if rate and count > 2:  # With one peer, what arrives has been shaped already.
                _shape(inside(switch), port, rate)
            hosts.append(host)
        yield hosts


def _shape(prefix: Sequence[str], interface: str, rate: int) -> None:
    # A larger burst would save up credit while a rank computes, and let small payloads go free.
    burst = max(rate // 8 // 1000, 3200)
    rule = f"qdisc add dev {interface} root tbf rate {rate}bit burst {burst} latency 100ms"
    _configure(prefix, "tc", rule)


def _hold(stack: ExitStack, command: list[str]) -> int:
    pipe = subprocess.PIPE
    waiting = [*command, "sh", "-c", "echo ready && exec cat"]
    holder = stack.enter_context(
        subprocess.Popen(waiting, stdin=pipe, stdout=pipe, stderr=pipe, text=True)
    )
    assert holder.stdout
    assert holder.stderr
    if not holder.stdout.readline():
        raise CannotEmulate(
            f"the kernel refuses a network namespace ({holder.stderr.read().strip()})"
        )
    return holder.pid


def _configure(prefix: Sequence[str], tool: str, *lines: str) -> None:
    command = [*prefix, _tool(tool), "-batch", "-"]
    done = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    if done.returncode:
        raise CannotEmulate(f"`{tool} {'; '.join(lines)}` failed ({' '.join(done.stderr.split())})")


def _tool(name: str) -> str:
    # An ordinary user's PATH often lacks the sbin folders.
    if path := shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin"):
        return path
    raise CannotEmulate(f"there is no `{name}` command, which Linux has in {_PACKAGES[name]}")
