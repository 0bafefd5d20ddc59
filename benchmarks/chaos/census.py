"""Counts what the orchestrator and its stages hold while they are idle. Linux only."""

import gc
import os
from pathlib import Path
from typing import NamedTuple

import psutil

SEGMENT = "/memfd:omnistage"


class Census(NamedTuple):
    """The memory, descriptors, shared memory segments and processes in use."""

    own_mb: float  # resident, without shared memory and files
    stages_mb: float
    descriptors: int  # the orchestrator's, without those of segments
    segments: int  # that the orchestrator maps, or holds to pass on
    orphans: int  # of those, the ones that no living stage can reuse
    processes: int


def segments_of(pid: int) -> set[str]:
    """Return the inodes of the segments that a process maps as shared.

    A private mapping is of a segment that another process passed on, and does not count.
    """
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if SEGMENT in line and " rw-s " in line}


def take() -> Census:
    gc.collect()
    own = psutil.Process()
    stages = own.children()
    targets = {path: os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()}
    segments = {str(fd.stat().st_ino) for fd, name in targets.items() if name.startswith(SEGMENT)}
    segments |= segments_of(own.pid)
    return Census(
        private_mb(own),
        sum(map(private_mb, stages)),
        sum(not target.startswith(SEGMENT) for target in targets.values()),
        len(segments),
        len(segments.difference(*(segments_of(stage.pid) for stage in stages))),
        len(stages),
    )


def private_mb(process: psutil.Process) -> float:
    memory = process.memory_info()
    return float(memory.rss - memory.shared) / 2**20
