"""A replica that dies or hangs is restarted, and its requests are retried."""

import asyncio
import os
import queue
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from omnistage import (
    Chunk,
    DeadlineExceeded,
    Orchestrator,
    Progress,
    Result,
    StageDied,
    SyncOrchestrator,
    TextDelta,
)
from omnistage.orchestrator.replicas.restarts import LONGEST_DELAY_S, STABLE_S, RestartPolicy
from tests.support import function, gone, lines, loads, one, pids, soon, states

pytestmark = pytest.mark.anyio


async def outcomes(omni, requests):
    ended = await asyncio.gather(*map(omni.generate, requests), return_exceptions=True)
    return [each["f"].value if isinstance(each, Result) else each for each in ended]


def test_the_delay_doubles_until_the_budget_is_spent():
    policy = RestartPolicy(9, 0.5)
    delays = [policy.on_death(1, excused=False) for _ in range(10)]
    assert delays == [0, 0.5, 1, 2, 4, 8, 16, 30, 30, None]
    assert policy.on_death(STABLE_S, excused=False) == 0
    assert RestartPolicy(0, 0.5).on_death(1, excused=True) is None


@given(st.integers(1, 5), st.lists(st.sampled_from(["own", "excused", "answer"]), max_size=40))
def test_only_a_replicas_own_deaths_in_a_row_spend_the_budget(budget, history):
    policy, in_a_row = RestartPolicy(budget, 1), 0
    for event in history:
        if event == "answer":
            policy.reset_strikes()
            in_a_row = 0
            continue
        in_a_row += event == "own"
        delay = policy.on_death(0, excused=event == "excused")
        assert (delay is None) == (in_a_row > budget)
        if delay is None:
            break
        assert delay <= LONGEST_DELAY_S


async def test_a_request_that_kills_its_stage_fails_alone():
    async with Orchestrator(one("act")) as omni:
        a, poison, b, c = await outcomes(omni, ["a", "kill", "b", "c"])
        assert [a, b, c] == ["a", "b", "c"]
        assert isinstance(poison, StageDied)
        assert "likely cause of 3 deaths" in str(poison) and "SIGKILL" in str(poison)
        assert omni.health()["f"][0].restarts == 3


@pytest.mark.parametrize(("replicas", "retries"), [(1, 2), (2, 1), (1, 0)])
@pytest.mark.system
async def test_poison_after_poison_never_spends_the_budget(replicas, retries):
    config = one("act", replicas=replicas, retries=retries, max_restarts=2, restart_backoff=0)
    async with Orchestrator(config) as omni:
        for _ in range(3):
            with pytest.raises(StageDied, match="SIGKILL"):
                await omni.generate("kill")
        if retries:
            mixed = await outcomes(omni, ["kill", "a", "b"] * 3)
            assert [each for each in mixed if isinstance(each, str)] == ["a", "b"] * 3
        assert await outcomes(omni, ["alive"]) == ["alive"] and "failed" not in states(omni)


async def test_a_replica_that_dies_of_every_request_is_given_up_and_fails_none():
    each = [{"env": {"FLAVOUR": flavour}} for flavour in ("bad", "good")]
    config = one("bad_replica", per_replica=each, max_restarts=2, restart_backoff=0)
    async with Orchestrator(config) as omni:
        for _ in range(3):
            await soon(lambda: states(omni) == ["ready", "ready"])
            assert await outcomes(omni, "abcd") == list("abcd")
        assert states(omni) == ["failed", "ready"]
        assert await outcomes(omni, "ef") == list("ef")


@pytest.mark.parametrize("retries", [2, 0])
async def test_a_retry_runs_no_earlier_stage_again_and_retries_0_runs_nothing_twice(
    tmp_path, retries
):
    first, second, gate = (tmp_path / name for name in ("first", "second", "gate"))
    stages = {
        "a": function("logged", defaults={"log": first}),
        "f": function(
            "logged",
            inputs={"prompt": "a.value"},
            defaults={"log": second, "gate": gate},
            retries=retries,
        ),
    }
    async with Orchestrator({"stages": stages}) as omni:
        running = asyncio.create_task(outcomes(omni, ["x"]))
        await soon(lambda: lines(second))
        os.kill(pids(omni)[0], signal.SIGKILL)
        gate.touch()
        (outcome,) = await running
    assert (lines(first), lines(second)) == (["x"], ["x", "x"] if retries else ["x"])
    assert outcome == "x" if retries else outcome.outputs["a"].value == "x"


async def test_requests_that_lose_their_replica_once_are_batched_again(tmp_path):
    config = one("where_all", batched=True, defaults={"gate": tmp_path / "gate"})
    async with Orchestrator(config) as omni:
        running = asyncio.gather(*(omni.generate({"item": n}) for n in range(5)))
        await soon(lambda: loads(omni) == [5])
        os.kill(pids(omni)[0], signal.SIGKILL)
        (tmp_path / "gate").touch()
        assert [result.stats["f"].largest_batch for result in await running] == [5] * 5


@pytest.mark.parametrize("vary", [False, True])
async def test_a_retry_neither_repeats_nor_contradicts_the_stream(tmp_path, vary):
    marker, seen = tmp_path / "died", ""
    async with Orchestrator(one("die_once")) as omni:
        try:
            async with omni.stream({"marker": str(marker), "vary": vary}) as events:
                async for outcome in events:
                    seen += outcome.text if isinstance(outcome, TextDelta) else ""
                    if seen == "ab":
                        marker.touch()
        except StageDied as error:
            outcome = error
    assert (seen, type(outcome)) == (("ab", StageDied) if vary else ("abcd", Result))


@pytest.mark.parametrize("change", [{}, {"vary": True}, {"short": True}])
async def test_chunks_are_compared_by_content_and_progress_never_goes_back(tmp_path, change):
    marker, seen, told = tmp_path / "died", [], ""
    async with Orchestrator(one("arrays_then_die")) as omni:
        try:
            async with omni.stream({"marker": marker, **change}) as events:
                async for event in events:
                    if isinstance(event, Progress | Chunk):
                        seen.append(event.step if isinstance(event, Progress) else event.value[0])
                    if len(seen) == 4:
                        marker.touch()
        except StageDied as error:
            told = str(error)
    assert seen == [1, 0, 2, 1, 3, 2, 4, 3][: 4 if change else 8]
    assert ("contradicted" in told) == bool(change)


async def test_restarts_back_off_then_stop_and_callbacks_hear_of_each(tmp_path, caplog):
    broken, heard, also = tmp_path / "broken", [], []
    config = one("Fragile", init_kwargs={"broken": broken}, max_restarts=3, restart_backoff=0.1)
    async with Orchestrator(config) as omni:
        omni.on_failure(lambda failure: 1 / 0)
        omni.on_failure(lambda failure: heard.append((failure, states(omni))))

        @omni.on_failure
        async def note(failure):
            also.append(failure.pid)

        broken.touch()
        os.kill(pid := pids(omni)[0], signal.SIGKILL)
        for _ in range(2):
            with pytest.raises(StageDied, match=r"is down.*no more"):
                await omni.generate({})
        await soon(lambda: len(also) == 4)
        assert [failure.restart_in for failure, _ in heard] == [0, 0.1, 0.2, None]
        assert [state for _, (state,) in heard] == ["restarting"] * 3 + ["failed"]
        first = heard[0][0]
        assert (first.stage, first.replica, first.pid, also[0]) == ("f", 0, pid, pid)
        assert "SIGKILL" in str(first.error) and "no more" in omni.health()["f"][0].reason
        assert "ZeroDivisionError" in caplog.text

        broken.unlink()
        await omni.restart("f")
        assert await outcomes(omni, ["back"]) == ["back"]


async def test_a_replica_that_fails_to_load_once_is_tried_again(tmp_path):
    broken = tmp_path / "broken"
    async with Orchestrator(one("Fragile", init_kwargs={"broken": broken})) as omni:
        omni.on_failure(lambda failure: "no more" in str(failure.error) and broken.unlink())
        broken.touch()
        os.kill(pids(omni)[0], signal.SIGKILL)
        assert await outcomes(omni, ["x"]) == ["x"]
        assert omni.health()["f"][0].restarts == 2


async def test_thousands_of_waiting_requests_fail_when_the_stage_is_down():
    async with Orchestrator(one("act", max_restarts=0, max_batch_size=1)) as omni:
        errors = await outcomes(omni, ["kill", *["x"] * 3000])
    assert all(isinstance(error, StageDied) and "is down" in str(error) for error in errors)


def test_a_sync_callback_can_use_its_orchestrator():
    heard = queue.Queue()
    with SyncOrchestrator(one("echo")) as omni:
        omni.on_failure(lambda failure: heard.put(omni.generate(failure.stage)["f"].value))
        os.kill(pids(omni)[0], signal.SIGKILL)
        assert heard.get(timeout=30) == "f"
        omni.scale("f", 2)
        omni.restart("f", drain=10)
        assert [replica.restarts for replica in omni.health()["f"]] == [2, 1]


async def test_the_heartbeat_finds_a_stopped_stage_and_its_request_goes_on():
    heard = []
    async with Orchestrator(one("echo", heartbeat_timeout=1)) as omni:
        omni.on_failure(heard.append)
        os.kill(pid := pids(omni)[0], signal.SIGSTOP)
        assert await outcomes(omni, ["x"]) == ["x"]
        await soon(lambda: gone(pid))
    (failure,) = heard
    assert "stage 'f' (replica 0)" in str(failure.error) and failure.requests == 1
    assert "heartbeat_timeout of 1 s" in str(failure.error)


@pytest.mark.real_processes  # A fork would connect before the signal.
async def test_a_stage_that_is_stopped_before_it_connects_is_found_too():
    async with Orchestrator(one("echo", heartbeat_timeout=1)) as omni:
        os.kill(first := pids(omni)[0], signal.SIGKILL)
        await soon(lambda: pids(omni) != [first])
        os.kill(pids(omni)[0], signal.SIGSTOP)
        assert await outcomes(omni, ["x"]) == ["x"]
        assert omni.health()["f"][0].restarts == 2


@pytest.mark.system
async def test_a_slow_step_that_holds_the_gil_trips_neither_heartbeat_nor_step_timeout():
    config = one("hold_the_gil", heartbeat_timeout=1, step_timeout=30, retries=0)
    async with Orchestrator(config) as omni:
        assert await outcomes(omni, [{"seconds": 4}]) == [0]


async def test_step_timeout_covers_an_rpc_from_its_deadline_on():
    async with Orchestrator(one("Counter", step_timeout=0.2)) as omni:
        assert await omni.rpc("f", "do", "nap") == ["nap"]
        with pytest.raises(DeadlineExceeded):
            await omni.rpc("f", "do", "hang", timeout=0.5)
        assert await outcomes(omni, [{}]) == [1]


async def test_a_replica_stuck_on_a_request_that_has_timed_out_does_not_look_idle(tmp_path):
    async with Orchestrator(one("act", replicas=2)) as omni:
        async with omni.stream({"prompt": "hang", "marker": tmp_path / "stuck"}):
            await soon((tmp_path / "stuck").exists)
        for word in "abc":
            assert (await omni.generate(word, timeout=30))["f"].value == word
        omni.kill()
