"""Take a command that was written for `horovodrun`: its flags, and `python` before the script."""

import ast
import dataclasses
import re
import shutil
import socket
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from thinwire.errors import UsageError
from thinwire.launch.config.command import Script, ranks_python
from thinwire.terminal import plain, say

_RENAMED = {
    "-np": "-n",
    "--np": "-n",
    "--num-proc": "-n",
    "--output-filename": "--run-dir",
    "--stall-check-warning-time-seconds": "--hang-warning",
    "--stall-check-shutdown-time-seconds": "--hang-timeout",
    "--reset-limit": "--max-restarts",
}
_TIMEOUTS = {"--start-timeout": "join_timeout", "--elastic-timeout": "restart_timeout"}
_ADAPTED = {"horovod": "Horovod", "grace_dl": "GRACE"}
_HOSTS = ("-H", "--hosts")
_INTERFACES = ("--network-interface", "--network-interfaces")

_SWITCHES = """
    autotune hierarchical-allreduce hierarchical-allgather torus-allreduce timeline-mark-cycles
    stall-check mpi-threads-disable log-hide-timestamp
"""
_PLAIN_SWITCHES = """
    --gloo --mpi --jsrun --tcp --verbose --disable-cache --log-with-timestamp
    --log-without-timestamp -prefix-timestamp --prefix-output-with-timestamp
"""
_SETTINGS = """
    --fusion-threshold-mb --cycle-time-ms --cache-capacity --autotune-log-file
    --autotune-warmup-samples --autotune-steps-per-sample --autotune-bayes-opt-max-samples
    --autotune-gaussian-process-noise --timeline-filename --mpi-args --binding-args
    --num-nccl-streams --thread-affinity --gloo-timeout-seconds --log-level --config-file
    -p --ssh-port -i --ssh-identity-file
"""
_WITHOUT_EFFECT = {
    **{f"--{no}{name}": 0 for name in _SWITCHES.split() for no in ("", "no-")},
    **dict.fromkeys(_PLAIN_SWITCHES.split(), 0),
    **dict.fromkeys(_SETTINGS.split(), 1),
    "--blacklist-cooldown-range": 2,
}
"""With the number of values that each takes."""

_NO_SSH = "thinwire starts nothing over ssh: on each machine, run `thinwire run --compat"
_FIXED = f"{_NO_SSH} --nnodes MACHINES --master-addr FIRST_HOST -n RANKS_PER_MACHINE SCRIPT`"
_ELASTIC = """
    --min-np --min-num-proc --max-np --max-num-proc --host-discovery-script --slots --slots-per-host
"""
_REFUSED = {
    **dict.fromkeys(["-hostfile", "--hostfile"], _FIXED),
    **dict.fromkeys(
        _ELASTIC.split(),
        f"{_NO_SSH} --nnodes MIN:MAX --keep-going --master-addr FIRST_HOST -n RANKS_PER_MACHINE "
        "SCRIPT`, where MIN and MAX count machines",
    ),
    **dict.fromkeys(["-cb", "--check-build"], "there is nothing to build; run `thinwire doctor`"),
}


class Flags:
    """Those of horovodrun's that a command has."""

    def __init__(self) -> None:
        self._given: list[str] = []
        self._ours: list[str] = []
        self._timeouts: list[str] = []

    def __bool__(self) -> bool:
        return bool(self._given)

    def take(self, word: str, rest: list[str]) -> bool:
        """Whether `word` is one. If so, its values leave `rest`."""
        flag, equals, value = re.sub(r"^-np(?=\d)", "-np=", word).partition("=")
        if flag in _REFUSED:
            raise _refusal(flag, _REFUSED[flag])
        if flag not in (*_RENAMED, *_TIMEOUTS, *_HOSTS, *_INTERFACES, *_WITHOUT_EFFECT):
            return False
        rest[:0] = [value] * bool(equals)
        if len(rest) < (count := _WITHOUT_EFFECT.get(flag, 1)):
            raise UsageError(f"{flag} needs a value")
        self._given.append(flag)
        self._translate(flag, "".join(rest[:count]))
        del rest[:count]
        return True

    def added_to(self, ours: list[str]) -> list[str]:
        if not self._given:
            return ours
        counts_ranks = {"-np", "--np", "--num-proc"}.intersection(self._given)
        if counts_ranks and any(word.startswith(("--nnodes", "--invite")) for word in ours):
            advice = "with several machines write -n, which counts this machine's ranks"
            raise _refusal(min(counts_ranks), advice)
        if idle := [flag for flag in dict.fromkeys(self._given) if flag in _WITHOUT_EFFECT]:
            say(f"these flags of horovodrun's have no effect here: {', '.join(idle)}", "note")
        settings = [f"--rdzv-conf={','.join(self._timeouts)}"] * bool(self._timeouts)
        return ["--compat", *self._ours, *settings, *ours]

    def _translate(self, flag: str, value: str) -> None:
        if flag in _TIMEOUTS:
            self._timeouts.append(f"{_TIMEOUTS[flag]}={value}")
        elif flag in _INTERFACES:
            self._ours.append(f"--local-addr={_address_on(value)}")
        elif flag in _HOSTS:
            hosts = {each.partition(":")[0] for each in value.split(",")}
            if not hosts <= {"localhost", "127.0.0.1", socket.gethostname()}:
                raise _refusal(flag, _FIXED)
        elif flag in _RENAMED and (_RENAMED[flag], value) != ("--hang-timeout", "0"):  # Never.
            self._ours.append(f"{_RENAMED[flag]}={value}")


def as_meant(script: Script, *, is_horovodruns: bool) -> Script:
    """Horovodrun runs any command, while our SCRIPT is Python unless a flag says otherwise."""
    if script.module or script.no_python:
        return script
    if re.fullmatch(r"python(3(\.\d+)?)?", Path(script.name).name):
        return _without_python(script)
    if not _is_a_program(script.name):
        return script
    if not is_horovodruns:
        raise UsageError(
            f"{script.name!r} is not a Python script; to run it as it is, put --no-python before "
            "it, or for a module, -m"
        )
    return dataclasses.replace(script, no_python=True)


def _is_a_program(name: str) -> bool:
    if not (path := Path(name)).is_file():
        return bool(shutil.which(name)) and not (path / "__main__.py").exists()
    with suppress(OSError), path.open("rb") as file:
        first = file.readline(256)
        if path.suffix == ".sh" or first.startswith(b"\x7fELF"):
            return True
        if path.suffix != ".py" and first.startswith(b"#!") and b"python" not in first:
            return not _parsed(path)  # Pip starts some Python scripts with #!/bin/sh.
    return False


def _parsed(path: Path) -> ast.Module | None:
    """Its faults are left for the ranks to report."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _without_python(script: Script) -> Script:
    """`python train.py` and `python -m train` mean what they would without that word."""
    if Path(script.name).is_file() and "/" not in script.name:
        return script
    if not (words := [*script.arguments][script.arguments[:1] == ["-u"] :]):
        raise UsageError(f"name a script after {script.name}")
    if not script.compat and (library := _adapted_import(words)):
        say(f"the script imports {library}, so it runs with --compat", "note")
        script = dataclasses.replace(script, compat=True)
    is_module = words[0] == "-m" and len(words) > 1
    if "/" in script.name or (words[0].startswith("-") and not is_module):
        python = script.name if "/" in script.name else ranks_python()
        return dataclasses.replace(script, name=python, arguments=["-u", *words], no_python=True)
    name, *arguments = words[is_module:]
    return dataclasses.replace(script, name=name, arguments=arguments, module=is_module)


def _adapted_import(words: Sequence[str]) -> str | None:
    """Not `dgc`, which may be a namesake. The DGC paper's scripts import Horovod too."""
    tree = next((_parsed(Path(word)) for word in words if word.endswith(".py")), None)
    modules = []
    for node in ast.walk(tree) if tree else ():
        if isinstance(node, ast.Import):
            modules += [each.name for each in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            modules.append(node.module)
    return next(filter(None, (_ADAPTED.get(each.partition(".")[0]) for each in modules)), None)


def _address_on(interfaces: str) -> str:
    known = psutil.net_if_addrs()
    for name in interfaces.split(","):
        for address in known.get(name, ()):
            if address.family == socket.AF_INET:
                return address.address
    raise UsageError(
        f"no network interface {plain(interfaces)} has an IPv4 address; this machine has "
        f"{', '.join(known)}"
    )


def _refusal(flag: str, advice: str) -> UsageError:
    return UsageError(f"{flag} is horovodrun's flag; {advice}. See docs/guides/migration.md")
