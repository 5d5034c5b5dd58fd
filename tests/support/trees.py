"""Fixture trees: machines and Python environments that are not here."""

import dataclasses
import os
import subprocess
import sys
import textwrap
from pathlib import Path

from thinwire.diagnose.doctor.environment import examine_environment
from thinwire.diagnose.doctor.machine import examine_machine

_PCI = {"nvidia": "0x10de", "amd": "0x1002", "intel": "0x8086"}
CUDA_13 = "__version__ = '2.13.0+cu130'\ncuda: Optional[str] = '13.0'\nhip = None"
ROCM = "__version__ = '2.9.0+rocm6.4'\ncuda = None\nhip: Optional[str] = '6.4.43482-0f2d60242'"
CPU = "__version__ = '2.13.0+cpu'\ncuda = None\nhip = None\nxpu = None"


def write(root, files):
    for name, text in files.items():
        (Path(root) / name).parent.mkdir(parents=True, exist_ok=True)
        (Path(root) / name).write_text(textwrap.dedent(text))


def gpu(vendor, driver=None, capability=None):
    """The files of a machine with that GPU. NVIDIA's works if it has a driver."""
    device = "sys/bus/pci/devices/0000:01:00.0"
    files = {f"{device}/class": "0x030200\n", f"{device}/vendor": _PCI[vendor] + "\n"}
    if driver:
        banner = f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {driver}  Tue May 14 2024\n"
        files |= {"proc/driver/nvidia/version": banner, "dev/nvidia0": ""}
    if capability:
        files["usr/lib/wsl/lib/nvidia-smi"] = f"#!/bin/sh\necho '{driver}, {capability}'"
    return files


def machine(root, files=None, **facts):
    write(root, files or {})
    for tool in Path(root).rglob("nvidia-smi"):
        tool.chmod(0o755)
    path, os.environ["PATH"] = os.environ["PATH"], ""  # Keep a real nvidia-smi out of it.
    try:
        found = examine_machine(Path(root))
    finally:
        os.environ["PATH"] = path
    healthy = {"disk": {}, "open_files": 1024, "host_resolves": True, "variables": {}}
    return dataclasses.replace(found, **healthy | facts)


def python_with(prefix, packages, python=sys.executable, **top_level):
    """A real, empty virtual environment, with these files as its packages."""
    subprocess.run([python, "-m", "venv", "--without-pip", prefix], check=True)
    write(next(Path(prefix).glob("lib/python*/site-packages")), packages)
    write(prefix, top_level)
    return str(Path(prefix, "bin/python"))


def environment(prefix, torch=CPU, packages=None, conda=(), imports=()):
    files = {"torch/__init__.py": "", "torch/version.py": torch} if torch else {}
    records = {f"conda-meta/{record}.json": "{}" for record in conda}
    return examine_environment(
        python_with(prefix, files | (packages or {}), **records), imports, 60
    )


def installed(name, version, *requires):
    lines = [f"Name: {name}", *(f"Requires-Dist: {each}" for each in requires)]
    return {f"{name}-{version}.dist-info/METADATA": "\n".join(lines) + "\n"}
