"""Counts the CPU threads that a pipeline may use, and divides them among busy replicas."""

import os
from contextlib import suppress
from pathlib import Path

import psutil


def usable_cpus(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Return OMP_NUM_THREADS, or else the least of physical cores, affinity and cgroup quota."""
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(asked):
        return int(asked)
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError):
            quota, period = " ".join((cgroup / name).read_text() for name in files).split()
            if quota.isdecimal():
                limits.append(max(1, int(quota) // int(period)))
    return min(limits)


def shares(total: int, busy: int) -> list[int]:
    """Divide `total` threads evenly among `busy` replicas, giving each at least one."""
    return [max(1, (total + index) // busy) for index in reversed(range(busy))]
