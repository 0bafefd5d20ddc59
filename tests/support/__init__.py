"""Code that several test files share.

This file has the small helpers. `steps.py` and the `*_steps.py` files hold the functions that test
stages run, and `fork_server.py` starts the tests' processes. Most other files are named after the
kind of stage that they start, and also compute what the stock library gives for the same request.
"""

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
    """Return the config of a pipeline whose only stage, `f`, is this function of steps.py."""
    return {"stages": {"f": function(name, **options)}}


def together(omni, requests):
    """Submit the requests at once to a SyncOrchestrator, and return the outcomes in order."""
    with omni.generate_many(requests, concurrency=len(requests)) as outcomes:
        return [outcome for _, outcome in sorted(outcomes, key=lambda pair: pair[0])]


def distance(a, b):
    """Return the largest difference between two images' values, from 0 to 255."""
    assert a.size == b.size
    return np.abs(np.asarray(a, int) - np.asarray(b, int)).max()


def eventually(condition, seconds=30):
    """Poll until `condition` holds. Use this only where there is no event to wait on."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"the condition did not hold within {seconds} s"
        time.sleep(0.01)


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def soon(condition, seconds=30):
    """Like `eventually`, but keeps the event loop running."""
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
