"""Delay and changes of speed. Times are bounded only from below, which load cannot upset."""

import sys
from pathlib import Path

import psutil
import pytest

from support.commands import finish, hosts_or_skip, in_process, run, started
from thinwire.bench import links

RECEIVE = """
import socket, sys
server = socket.create_server(("", 5000))
print(flush=True)
with server.accept()[0] as peer:
    while data := peer.recv(1 << 16):
        peer.sendall(b"!" * data.count(b"?"))
"""
SEND = """
import socket, sys, time
with socket.create_connection((sys.argv[1], 5000)) as peer:
    started = time.monotonic()
    peer.sendall(bytes(int(sys.argv[2])) + b"?")
    assert peer.recv(1) == b"!"
    print(time.monotonic() - started)
"""


def bytes_sent(host):
    table = Path(f"/proc/{host.holder}/net/dev").read_text()
    return int(table.partition(f"{host.interface}:")[2].split()[8])


def seconds_to_send(size, source, target):
    with started(*target.prefix, sys.executable, "-S", "-c", RECEIVE) as receiver:
        receiver.stdout.readline()
        done = run(*source.prefix, sys.executable, "-S", "-c", SEND, target.address, size)
        finish(receiver)
    return float(done.stdout)


@pytest.mark.parametrize("count", [2, 3])
def test_delay_slows_round_trips_and_leaves_the_byte_count(count):
    others = set(psutil.Process().children())
    with hosts_or_skip(count, 10**8, delay=0.04) as hosts:
        assert seconds_to_send(0, hosts[-1], hosts[-2]) >= 0.04
        before = bytes_sent(hosts[0])
        seconds_to_send(10**6, hosts[0], hosts[1])
        assert 10**6 < bytes_sent(hosts[0]) - before < 1.15 * 10**6
    assert set(psutil.Process().children()) <= others


def test_a_live_link_changes_speed():
    with hosts_or_skip(2) as hosts:
        links.reshape(hosts, 10**6)
        assert seconds_to_send(30_000, *hosts) > 0.2
        links.reshape(hosts, None)
        shown = run(*hosts[0].prefix, "sh", "-c", "PATH=$PATH:/sbin tc qdisc show dev eth0")
        assert "rate 100Gbit" in shown.stdout


@pytest.mark.parametrize("delay", ["40", "soon", "3s", ""])
def test_wrong_delays(delay):
    assert "such as 40ms" in in_process("demo", "--delay", delay, status=2).stderr
