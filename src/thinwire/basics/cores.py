"""How many cores this process may really use."""

import math
import os
from pathlib import Path

import psutil


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Count the physical cores that this process's affinity and its container's quota allow.

    Args:
        cgroup: Where the control group with the quota is mounted.
    """
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = " ".join((cgroup / name).read_text() for name in files).split()
        except (OSError, ValueError):
            continue
        if quota.isdecimal():
            limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def threads_for_each(ranks: int) -> int:
    return max(usable_cores() // ranks, 1)
