"""Samples what idle processes hold, and judges whether that has grown. Linux only."""

import os
from pathlib import Path
from typing import NamedTuple

import psutil

from ..chaos.census import SEGMENT, private_mb


class Usage(NamedTuple):
    """What one process holds."""

    pid: int
    mb: float  # resident, without shared memory and files
    descriptors: int  # without those of segments, whose bounded pools grow with the busiest moment
    threads: int


Sample = dict[str, Usage]  # By the process's name.
# How much each process may gain after the warm-up. anyio's pool has up to 40 threads, on demand.
ALLOWANCE = {"mb": 8, "descriptors": 0, "threads": 40}


def usage_of(pid: int) -> Usage:
    process = psutil.Process(pid)
    targets = map(os.path.realpath, Path(f"/proc/{pid}/fd").iterdir())
    descriptors = sum(not target.startswith(SEGMENT) for target in targets)
    return Usage(pid, private_mb(process), descriptors, process.num_threads())


def warm_up_rounds(rounds: int) -> int:
    """Return how many rounds the stores and caches get in which to fill."""
    return -(-rounds // 3)


def grown(samples: list[Sample]) -> list[str]:
    """Describe each process that was replaced, or that has outgrown the warm-up's last sample."""
    baseline, faults = samples[warm_up_rounds(len(samples)) - 1], []
    for name, last in samples[-1].items():
        if last.pid != samples[0][name].pid:
            faults.append(f"{name} was restarted")
        for field, allowed in ALLOWANCE.items():
            before, after = getattr(baseline[name], field), getattr(last, field)
            if after > before + allowed:
                faults.append(f"{name}: {field} grew from {before:.0f} to {after:.0f}")
    return faults


def table(samples: list[Sample]) -> str:
    rows = [["Round", *samples[0]], ["---"] * (len(samples[0]) + 1)]
    for number, sample in enumerate(samples, 1):
        cells = (f"{each.mb:.1f}, {each.descriptors}, {each.threads}" for each in sample.values())
        rows.append([str(number), *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
