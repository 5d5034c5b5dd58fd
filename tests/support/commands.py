"""Run thinwire as a user does."""

import contextlib
import io
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
import warnings
from pathlib import Path

import psutil
import pytest

from thinwire.bench import links
from thinwire.cli.main import main

ROOT = Path(__file__).parents[2]
THINWIRE = [sys.executable, "-m", "thinwire"]
HEALTHY = tuple(
    f"tests/{each}/" for each in ("examples", "recipes", "translate", "caption", "robot")
)
"""No job of these tests may raise an alarm."""
ALARM = re.compile(
    r"warning\[(same-data|epoch-order-repeats|gradients-not-exchanged|ranks-diverged"
    r"|non-finite-gradients|ranks-race-on-files)\]"
    r"|has made no progress|Exception ignored in thread"
)


@contextlib.contextmanager
def started(*command, **environment):
    pipe = subprocess.PIPE
    with subprocess.Popen(
        list(map(str, command)), stdout=pipe, stderr=pipe, text=True, env=os.environ | environment
    ) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGTERM)


def finish(process, status=0):
    stdout, stderr = process.communicate(timeout=150)
    assert process.returncode == status, stdout + stderr
    if os.environ.get("PYTEST_CURRENT_TEST", "").startswith(HEALTHY):
        assert not ALARM.search(stderr), stderr
    return subprocess.CompletedProcess(process.args, status, stdout, stderr)


def run(*command, status=0, **environment):
    with started(*command, **environment) as process:
        return finish(process, status)


def thinwire(*arguments, status=0, **environment):
    return run(*THINWIRE, *arguments, status=status, **environment)


def in_process(*arguments, status=0):
    """As `thinwire`, without the seconds that a new process needs to import torch."""
    stdout, stderr = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
        warnings.catch_warnings(),
    ):
        try:
            code = main(list(map(str, arguments)))
        except SystemExit as stop:
            code = stop.code
    assert code == status, stdout.getvalue() + stderr.getvalue()
    return subprocess.CompletedProcess(arguments, code, stdout.getvalue(), stderr.getvalue())


def script(source, name="train.py"):
    Path(name).write_text(textwrap.dedent(source))
    return name


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


def listening(pid=None):
    """The addresses at which a process and its children listen."""
    found, process = set(), psutil.Process(pid)
    for each in [process, *process.children()]:
        with contextlib.suppress(psutil.NoSuchProcess):
            found |= {tuple(at.laddr) for at in each.net_connections() if at.status == "LISTEN"}
    return found


@contextlib.contextmanager
def hosts_or_skip(count, rate=None, delay=0):
    with contextlib.ExitStack() as stack:
        try:
            hosts = stack.enter_context(links.emulated(count, rate, delay))
        except links.CannotEmulate as error:
            pytest.skip(f"links cannot be emulated here: {error}")
        yield hosts


def small_disk_or_skip(folder, size):
    """A prefix under which a command finds a private, small file system at `folder`."""
    prefix = [
        "unshare",
        "-Urm",
        "sh",
        "-c",
        f'mount -t tmpfs -o size={size} none {folder} && "$@"',
        "-",
    ]
    if subprocess.run([*prefix, "true"], check=False).returncode:
        pytest.skip(f"a small disk cannot be mounted on {folder} here")
    return prefix
