"""What many tests share."""

import time
from pathlib import Path

import anyio
import numpy as np
import psutil

ROOT = Path(__file__).parents[2]
STEPS = Path(__file__).parent / "steps.py"
EDGE_STEPS = Path(__file__).parent / "edge_steps.py"
PAINTER = ROOT / "stage_configs" / "painter"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def function(name, **options):
    return {"type": "function", "call": f"{STEPS}:{name}", **options}


def one(name, **options):
    """A pipeline whose only stage, `f`, is this function."""
    return {"stages": {"f": function(name, **options)}}


def together(omni, requests):
    """Submits all at once to a SyncOrchestrator; returns the outcomes in order."""
    with omni.generate_many(requests, concurrency=len(requests)) as outcomes:
        return [outcome for _, outcome in sorted(outcomes, key=lambda pair: pair[0])]


def distance(a, b):
    """The largest difference between two images, of 255."""
    assert a.size == b.size
    return np.abs(np.asarray(a, int) - np.asarray(b, int)).max()


def eventually(condition, seconds=30):
    """For what another process does in its own time, with no event to wait on."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def soon(condition, seconds=30):
    """`eventually`, with the caller's loop running."""
    with anyio.fail_after(seconds):
        while not condition():
            await anyio.sleep(0.01)


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


def states(omni, stage="f"):
    return [replica.state for replica in omni.health()[stage]]


def pids(omni, stage="f"):
    return [replica.pid for replica in omni.health()[stage]]


def loads(omni, stage="f"):
    return [replica.in_flight for replica in omni.health()[stage]]


def edge_step(name, **options):
    return {"type": "function", "call": f"{EDGE_STEPS}:{name}", **options}
