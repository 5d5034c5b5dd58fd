"""Facts about the machine, read from a root folder that tests replace with a fixture."""

import os
import platform
import re
import resource
import shutil
import socket
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from thinwire.diagnose.doctor.children import output_of

Version = tuple[int, ...]

_VENDORS = {"0x10de": "nvidia", "0x1002": "amd", "0x8086": "intel"}
_TOOL_SECONDS = 5


@dataclass(frozen=True, kw_only=True)
class Machine:
    vendors: frozenset[str]
    """Of its GPUs: nvidia, amd, intel, apple."""
    nvidia_driver: Version | None
    nvidia_devices: int
    capabilities: list[Version]
    amd_device: bool | None
    """Whether this user may open /dev/kfd. None if there is none."""
    wsl: bool
    wsl_gpu: bool
    wsl_nat: bool
    shared_memory: int | None
    """Free bytes, here and below."""
    memory_limit: int | None
    disk: Mapping[str, int]
    open_files: int
    host_name: str
    host_resolves: bool
    variables: Mapping[str, str]
    """Those that choose GPUs."""


def examine_machine(root: Path = Path("/")) -> Machine:
    wsl = "microsoft" in _text(root / "proc/version").lower()
    smi = shutil.which("nvidia-smi") or str(root / "usr/lib/wsl/lib/nvidia-smi")
    listing = output_of(
        [smi, "--query-gpu=driver_version,compute_cap", "--format=csv,noheader"], _TOOL_SECONDS
    )
    gpus = re.findall(r"(?m)^([\d.]+), *([\d.]+)", listing or "")
    module = re.findall(r"\s(\d{3,}\.[\d.]+)\s", _text(root / "proc/driver/nvidia/version"))
    driver = [*module, *(driver for driver, _ in gpus)]
    vendors = _display_vendors(root) | ({"nvidia"} if driver else set())
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        vendors.add("apple")
    kfd, limit = root / "dev/kfd", resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    places = (Path.cwd(), Path(os.environ.get("TMPDIR") or "/tmp"))
    return Machine(
        vendors=frozenset(vendors | ({"amd"} if kfd.exists() else set())),
        nvidia_driver=parse_version(driver[0]) if driver else None,
        nvidia_devices=len(gpus) or len(list((root / "dev").glob("nvidia[0-9]*"))),
        capabilities=[parse_version(capability) for _, capability in gpus],
        amd_device=os.access(kfd, os.R_OK | os.W_OK) if kfd.exists() else None,
        wsl=wsl,
        wsl_gpu=(root / "usr/lib/wsl/lib/libcuda.so.1").exists(),
        wsl_nat=wsl and _is_behind_nat(root),
        shared_memory=_free(root / "dev/shm"),
        memory_limit=memory_limit(root),
        disk={str(place): free for place in places if (free := _free(place)) is not None},
        open_files=sys.maxsize if limit == resource.RLIM_INFINITY else limit,
        host_name=socket.gethostname(),
        host_resolves=_own_name_resolves(),
        variables={
            name: value for name, value in os.environ.items() if name.endswith("_VISIBLE_DEVICES")
        },
    )


def parse_version(text: str) -> Version:
    match = re.match(r"\d+(\.\d+)*", text)
    return tuple(map(int, match[0].split("."))) if match else ()


def spell_version(version: Version) -> str:
    return ".".join(map(str, version))


def memory_cgroups(root: Path = Path("/")) -> list[Path]:
    """This process's memory cgroup and its ancestors, under version 1 or 2."""
    folders = []
    for kind, path in re.findall(r"(?m)^\d+:(memory|):/(.*)", _text(root / "proc/self/cgroup")):
        folders += [
            root / "sys/fs/cgroup" / kind / each for each in (Path(path), *Path(path).parents)
        ]
    return folders


def memory_limit(root: Path = Path("/")) -> int | None:
    files = (
        folder / name
        for folder in memory_cgroups(root)
        for name in ("memory.max", "memory.limit_in_bytes")
    )
    limits = [int(text) for file in files if (text := _text(file).strip()).isdecimal()]
    return min((limit for limit in limits if limit < 2**60), default=None)


def kills_for_memory(root: Path = Path("/")) -> int | None:
    """The kernel's count of out-of-memory kills, in the nearest scope that keeps one."""
    names = ("memory.events", "memory.oom_control")
    for file in (
        *(folder / name for folder in memory_cgroups(root) for name in names),
        root / "proc/vmstat",
    ):
        if match := re.search(r"(?m)^oom_kill (\d+)", _text(file)):
            return int(match[1])
    return None


def _display_vendors(root: Path) -> set[str]:
    devices = [
        each
        for each in root.glob("sys/bus/pci/devices/*")
        if _text(each / "class").startswith(("0x03", "0x12"))
    ]
    devices += root.glob("sys/class/drm/card*/device")
    return {
        _VENDORS[code]
        for device in devices
        if (code := _text(device / "vendor").strip()) in _VENDORS
    }


def _is_behind_nat(root: Path) -> bool:
    """WSL's default network has its gateway in 172.16.0.0/12. Addresses here are little-endian."""
    gateways = re.findall(r"(?m)^\S+\s+00000000\s+([0-9A-F]{8})", _text(root / "proc/net/route"))
    return any(int(gateway, 16) & 0xF0FF == 0x10AC for gateway in gateways)


def _own_name_resolves() -> bool:
    code = "import socket; socket.getaddrinfo(socket.gethostname(), None); print('resolves')"
    return (
        output_of([sys.executable, "-I", "-S", "-c", code], _TOOL_SECONDS) or ""
    ).strip() == "resolves"


def _free(folder: Path) -> int | None:
    try:
        return shutil.disk_usage(folder).free
    except OSError:
        return None


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
