"""Flags from PET_* variables, which torchrun reads and Kubeflow sets."""

import os
import re

from thinwire.errors import UsageError

_NUMBER = (r"\d+", "a whole number")
_TEXT = (r".+", "one line")
_FLAGS = {
    "nproc-per-node": (r"\d+|auto|cpu|gpu", "a number, auto, cpu or gpu"),
    "nnodes": (r"\d+(:\d+)?", "N or MIN:MAX"),
    "node-rank": _NUMBER,
    "master-addr": _TEXT,
    "master-port": _NUMBER,
    "local-addr": _TEXT,
    "rdzv-backend": ("static|c10d", "static or c10d"),
    "rdzv-endpoint": _TEXT,
    "rdzv-id": _TEXT,
    "rdzv-conf": _TEXT,
    "standalone": ("0|1", "0 or 1"),
    "max-restarts": _NUMBER,
    "monitor-interval": (r"\d*\.?\d+", "a number of seconds"),
    "redirects": _TEXT,
    "tee": _TEXT,
    "local-ranks-filter": _TEXT,
    "role": _TEXT,
}


def flags_from_environment() -> list[str]:
    """To go before the user's own flags, which then win."""
    flags = []
    for flag, (pattern, wording) in _FLAGS.items():
        variable = "PET_" + flag.upper().replace("-", "_")
        if not (value := os.environ.get(variable, "").strip()):
            continue
        if not re.fullmatch(pattern, value):
            raise UsageError(f"{variable} must be {wording}, but it is {value!r}")
        if flag != "standalone":
            flags.append(f"--{flag}={value}")
        elif value == "1":
            flags.append("--standalone")
    return flags
