"""An inline stage behaves as a process does, on a thread of the caller's."""

import asyncio
import os
import subprocess
import sys
import threading
import types

import numpy as np
import psutil
import pytest

from omnistage import (
    Aborted,
    Chunk,
    ConfigError,
    DeadlineExceeded,
    Orchestrator,
    StageDied,
    StageError,
)
from tests.support import PAINTER, SMOL, function, one, pids, soon

pytestmark = pytest.mark.anyio


def threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("omnistage")]


async def test_an_inline_stage_runs_the_callers_own_objects_beside_a_process(monkeypatch):
    seen = []
    mine = types.SimpleNamespace(step=lambda prompt: seen.append(threads()) or prompt + 1)
    monkeypatch.setitem(sys.modules, "mine", mine)
    stages = {
        "f": {"type": "function", "call": "mine:step", "inline": True},
        "g": function("echo", inputs={"prompt": "f.value"}),
    }
    async with Orchestrator({"stages": stages}) as omni:
        assert pids(omni) == [os.getpid()] != pids(omni, "g")
        assert (await omni.generate({"prompt": np.zeros(100_000)}))["g"].value.all()
        assert await omni.rpc("f", "jobs") == [0]
    assert seen == [["omnistage f:0"]]


async def test_inline_stages_stream_scale_and_leave_no_thread_or_descriptor():
    async def use():
        async with Orchestrator(one("count_async", inline=True)) as omni:
            await omni.scale("f", 2)
            await omni.restart("f")
            async with omni.stream({"n": 3000}) as events:
                *chunks, _, _ = [event async for event in events]
            async with omni.stream({"n": 10**9}) as events:
                await anext(events)
        assert chunks == [Chunk(n, "f") for n in range(3000)]

    await use()
    before = psutil.Process().num_fds()
    await use()
    await soon(lambda: not threads() and psutil.Process().num_fds() <= before)


async def test_an_inline_stage_fails_and_restarts_as_a_process_does():
    async with Orchestrator(one("act", inline=True)) as omni:
        with pytest.raises(StageError, match="on purpose"):
            await omni.generate("raise")
        with pytest.raises(StageDied, match="SystemExit: 139"):
            await omni.generate("exit")
        assert (await omni.generate("x"))["f"].value == "x"
    with pytest.raises(StageError, match="failed to load: OSError"):
        await Orchestrator(one("Counter", init_kwargs={"fail": True}, inline=True)).start()


async def test_a_stuck_inline_stage_is_left_behind_and_ends_when_it_can(tmp_path, skip_ahead):
    gate = tmp_path / "gate"
    meeting = {"meeting": [tmp_path / "here", gate]}
    loading = Orchestrator(one("Counter", init_kwargs=meeting, inline=True, init_timeout=100))
    starting = asyncio.create_task(loading.start())
    await soon((tmp_path / "here").exists)
    await skip_ahead(100)
    with pytest.raises(DeadlineExceeded, match="init_timeout"):
        await starting
    async with Orchestrator(one("meet", inline=True)) as omni:
        stuck = asyncio.create_task(omni.generate({"mine": tmp_path / "in", "theirs": gate}))
        await soon((tmp_path / "in").exists)
        omni.kill()
    with pytest.raises(Aborted):
        await stuck
    assert len(threads()) == 2
    gate.touch()
    await soon(lambda: not threads())


@pytest.mark.parametrize(
    "option",
    [
        {"env": {"A": 1}},
        {"devices": 0},
        {"step_timeout": 1},
        {"heartbeat_timeout": 1},
        {"per_replica": [{"env": {"A": 1}}]},
    ],
)
def test_an_option_that_needs_a_process_is_refused(option):
    with pytest.raises(ConfigError, match=r"stages.f.\w+: needs a process of its own"):
        Orchestrator(one("echo", inline=True, **option))


@pytest.mark.system
def test_inline_stages_that_import_the_model_libraries_at_once_all_start():
    script = f"""
from omnistage import SyncOrchestrator
text = {{"type": "text", "model": {SMOL!r}}}
task = {{"type": "task", "model": "openai/whisper-tiny"}}
paint = {{"type": "diffusion", "model": {str(PAINTER)!r}, "max_batch_size": 1}}
stages = {{each["type"]: each | {{"inline": True}} for each in (text, task, paint)}}
with SyncOrchestrator({{"stages": stages}}) as omni:
    print(*(replicas[0].state for replicas in omni.health().values()))
"""
    assert (
        subprocess.check_output([sys.executable, "-c", script], text=True) == "ready ready ready\n"
    )
