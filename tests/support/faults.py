"""Runs the stages of fragile_steps.py."""

import asyncio
from pathlib import Path

from omnistage import Orchestrator

FRAGILE_STEPS = Path(__file__).parent / "fragile_steps.py"


def fragile_stage(name, **options):
    return {"type": "function", "call": f"{FRAGILE_STEPS}:{name}", **options}


def fragile(name, **options):
    """Return an orchestrator whose only stage, `f`, is this function."""
    return Orchestrator({"stages": {"f": fragile_stage(name, **options)}})


def outcomes(omni, requests, **options):
    """Submit the requests at once, and gather each one's result or error."""
    calls = (omni.generate(request, **options) for request in requests)
    return asyncio.gather(*calls, return_exceptions=True)
