"""Closing drains and aborts requests, and leaves no process behind."""

import asyncio
import os
import signal
import subprocess
import sys

import pytest

from omnistage import Aborted, Orchestrator
from tests.support import eventually, function, gone, lines, loads, one, pids, soon

pytestmark = pytest.mark.anyio


async def test_closing_drains_what_can_finish_aborts_the_rest_and_takes_no_more(tmp_path):
    stages = {"f": function("gated"), "g": function("echo", inputs={"prompt": "f.value"})}
    async with Orchestrator({"stages": stages}) as omni:
        quick, endless = (
            asyncio.create_task(omni.generate({"gate": tmp_path / name})) for name in "ab"
        )
        await soon(lambda: loads(omni) == [2])
        closing = asyncio.create_task(omni.close(drain=1000))
        await asyncio.sleep(0)
        with pytest.raises(Aborted, match="closed"):
            await omni.generate({})
        os.kill(pids(omni)[0], signal.SIGKILL)  # supervision lasts through the drain
        (tmp_path / "a").touch()
        assert (await quick)["g"].value == pids(omni)[0]
        assert not closing.done()
        await omni.close(drain=0.1)
        await closing
        with pytest.raises(Aborted, match="closed"):
            await endless
        assert all(map(gone, pids(omni) + pids(omni, "g")))


@pytest.mark.system
async def test_a_stage_that_will_not_leave_is_terminated_and_then_killed(tmp_path):
    log = tmp_path / "log"
    async with Orchestrator(one("Stubborn", init_kwargs={"log": log})) as omni, omni.stream({}):
        await soon(lambda: lines(log))
    assert lines(log) == ["called", "SIGTERM"] and gone(pids(omni)[0])


async def test_a_close_that_is_cancelled_kills_at_once(tmp_path):
    log = tmp_path / "log"
    async with Orchestrator(one("Stubborn", init_kwargs={"log": log})) as omni:
        running = asyncio.create_task(omni.generate({}))
        await soon(lambda: lines(log))
        closing = asyncio.create_task(omni.close(drain=1000))
        await asyncio.sleep(0)
        closing.cancel()
        with pytest.raises(Aborted):
            await running
    assert lines(log) == ["called"] and gone(pids(omni)[0])


@pytest.mark.system
async def test_closing_with_messages_queued_for_a_stopped_stage_returns():
    config = one("echo", heartbeat_timeout=1000) | {"drain_timeout": 0}
    async with Orchestrator(config) as omni:
        os.kill(pids(omni)[0], signal.SIGSTOP)
        calls = (omni.generate({"prompt": bytes(2**20)}) for _ in range(50))
        running = asyncio.gather(*calls, return_exceptions=True)
        await soon(lambda: loads(omni) == [50])
    assert {type(error) for error in await running} == {Aborted} and gone(pids(omni)[0])


ASYNC = """
import asyncio, signal
from omnistage import Aborted, Orchestrator
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
async def main():
    async with Orchestrator({config!r}, handle_signals={handled}) as omni:
        try:
            async with omni.stream({{}}) as events:
                print(omni.health()["f"][0].pid, await anext(events), flush=True)
                async for _ in events: pass
        except Aborted as error:
            print(error, omni.signal)
asyncio.run(main())
"""
SYNC = ASYNC.replace("asyncio.run(main())", "main()").replace("await anext", "next")
SYNC = SYNC.replace("async ", "").replace("Orchestrator", "SyncOrchestrator")


@pytest.fixture
def streaming(tmp_path, tmp_path_factory):
    """Starts a script, and returns it once it streams. Afterwards, nothing of it may remain."""
    temporary, started = tmp_path_factory.mktemp("t"), []

    def start(script, handled=True, heartbeat=10, **config):
        config = one("forever", heartbeat_timeout=heartbeat, max_restarts=0) | config
        (file := tmp_path / "script.py").write_text(script.format(config=config, handled=handled))
        process = subprocess.Popen(
            [sys.executable, file],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env={**os.environ, "TMPDIR": str(temporary)},
        )
        stage, event = process.stdout.readline().split(maxsplit=1)
        assert "tick" in event
        started.append((process, int(stage)))
        return process

    yield start
    for process, stage in started:
        process.kill()
        eventually(lambda stage=stage: gone(stage))
    assert not list(temporary.iterdir())


@pytest.mark.parametrize("script", [ASYNC, SYNC], ids=["async", "sync"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_during_a_stream_drains_and_then_ends_it_with_an_error(streaming, script, number):
    process = streaming(script, drain_timeout=0.1)
    process.send_signal(number)
    notice, error = process.communicate(timeout=60)[0].splitlines()
    assert "have 0.1 s to end" in notice and process.returncode == 0
    assert error == f"the orchestrator was closed by {number.name} {number.value}"


@pytest.mark.parametrize("script", [ASYNC, SYNC], ids=["async", "sync"])
def test_a_second_signal_ends_it_at_once(streaming, script):
    process = streaming(script, drain_timeout=1000)
    process.send_signal(signal.SIGTERM)
    assert "have 1000 s to end" in process.stdout.readline() and process.poll() is None
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130


@pytest.mark.parametrize("script", [ASYNC, SYNC], ids=["async", "sync"])
@pytest.mark.parametrize(
    "number", [pytest.param(signal.SIGTERM, marks=pytest.mark.real_processes), signal.SIGINT]
)
def test_without_handle_signals_a_signal_ends_the_script_as_ever(streaming, script, number):
    process = streaming(script, handled=False, drain_timeout=1000)
    process.send_signal(number)
    assert process.wait(60) == -number


@pytest.mark.system
def test_a_suspended_orchestrator_keeps_its_stages(streaming):
    process = streaming(ASYNC, heartbeat=1, drain_timeout=0)
    process.send_signal(signal.SIGSTOP)
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(2.5)
    process.send_signal(signal.SIGCONT)
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(2.5)
    process.terminate()
    assert "closed by SIGTERM" in process.communicate(timeout=60)[0]
