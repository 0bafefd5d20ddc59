"""The functions of `when`, `unless` and `each` cannot harm the caller's process."""

import threading

import pytest

from omnistage import DeadlineExceeded, Orchestrator
from tests.support import soon
from tests.support.faults import FRAGILE_STEPS, fragile_stage, outcomes

pytestmark = pytest.mark.anyio


def guarded(**options):
    when = {"from": "request.prompt", "call": f"{FRAGILE_STEPS}:allowed"}
    stages = {
        "f": fragile_stage("echo", when=when, **options),
        "plain": fragile_stage("echo", inline=True),
    }
    return Orchestrator({"stages": stages})


async def test_stuck_busy_and_crashing_conditions_stay_out_of_the_callers_process():
    async with guarded() as omni:
        hooks = omni._pipeline.hooks["f"]
        [replica] = hooks.replicas
        threads = threading.active_count()
        stuck = outcomes(omni, ["stuck"] * 66)
        assert (await omni.generate("fine"))["f"].value == "fine"
        assert threading.active_count() <= threads
        stuck.cancel()
        await soon(lambda: not replica.load)
        assert (await omni.generate("fine"))["f"].value == "fine"
        assert hooks.replica_set.health()[0].restarts == 1  # which freed the stuck threads
        [busy] = await outcomes(omni, ["busy"], timeout=0.2)
        assert isinstance(busy, DeadlineExceeded)
        assert (await omni.generate("other", outputs=["plain"]))["plain"].value == "other"
        omni.kill()
