"""Calls to a stage's methods: their answers, errors and timeouts."""

import asyncio

import pytest

from omnistage import (
    DeadlineExceeded,
    InvalidRequest,
    Orchestrator,
    StageDied,
    StageError,
)
from tests.support import one

pytestmark = pytest.mark.anyio


@pytest.fixture
async def omni():
    async with Orchestrator(one("Counter", init_kwargs={"start": 5})) as omni:
        yield omni


async def test_concurrent_calls_get_their_own_answers(omni):
    answers = await asyncio.gather(*(omni.rpc("f", "do", n) for n in range(200)))
    assert answers == [[n] for n in range(200)]
    assert await omni.rpc("f", "do", what=None) == [None]


async def test_a_call_that_raises_brings_its_traceback(omni):
    with pytest.raises(StageError, match="ZeroDivisionError: on purpose") as caught:
        await omni.rpc("f", "do", "raise")
    assert "steps.py" in caught.value.traceback


async def test_late_rpc_answer_reaches_nobody_and_an_expired_call_never_starts(omni, tmp_path):
    with pytest.raises(DeadlineExceeded, match="held_until"):
        await omni.rpc("f", "held_until", str(tmp_path / "gate"), timeout=0.3)
    with pytest.raises(DeadlineExceeded):
        await omni.rpc("f", "do", "kill", timeout=0.01)
    peek = asyncio.create_task(omni.rpc("f", "peek"))
    await asyncio.sleep(0.02)  # past the deadline by the stage's clock too
    (tmp_path / "gate").touch()
    assert await peek == [5]


@pytest.mark.parametrize(("method", "hint"), [("peak", "did you mean 'peek'"), ("_private", "")])
async def test_only_public_methods_can_be_called(omni, method, hint):
    with pytest.raises(InvalidRequest, match=f"unknown method '{method}'; {hint}"):
        await omni.rpc("f", method)


async def test_a_death_fails_the_waiting_call(omni):
    with pytest.raises(StageDied, match=r"stage 'f' \(replica 0\) was killed by SIGKILL"):
        await omni.rpc("f", "do", "kill")
