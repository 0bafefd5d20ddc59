"""What a stage's faults may and may not do to other requests, and to the caller's process."""

import asyncio
import importlib.util
import math
import signal
import sys
import threading

import pytest
import torch

from omnistage import DeadlineExceeded, OmniError, Orchestrator, StageDied, StageError
from omnistage.stages.options.common import ModelOptions
from omnistage.stages.types.text import TextOptions
from omnistage.workers.model.engine import ModelEngine, global_generators
from omnistage.workers.runtime.device.errors import FatalDeviceError, check_device
from omnistage.workers.runtime.watchdog import Watchdog
from tests.support import ROOT, soon

pytestmark = pytest.mark.anyio
STEPS = ROOT / "tests" / "support" / "fragile_steps.py"


def stage(name, **options):
    return {"type": "function", "call": f"{STEPS}:{name}", **options}


def one(name, **options):
    return Orchestrator({"stages": {"f": stage(name, **options)}})


def outcomes(omni, requests, **options):
    calls = (omni.generate(request, **options) for request in requests)
    return asyncio.gather(*calls, return_exceptions=True)


async def test_a_step_is_timed_by_default_and_a_death_quotes_no_request(caplog):
    async with one("note", retries=0) as omni:
        assert 3500 < (await omni.generate("a secret"))["f"].value <= 3601
        for prompt in ("crash", "raise a secret"):
            with pytest.raises(StageDied) as death:
                await omni.generate(prompt)
            assert "secret" not in str(death.value) and "secret" in death.value.traceback
    assert "checking a secret" in caplog.text


def test_a_long_step_timeout_is_set_once_for_many_steps_and_not_left_running(monkeypatch):
    timers = []
    monkeypatch.setattr(signal, "getsignal", lambda _: print)  # as if the stage had a handler
    monkeypatch.setattr(signal, "setitimer", lambda _, seconds: timers.append(round(seconds, 3)))
    clock = iter([0.0, 0.5, 0.9, 1.5, 100.0, 100.0])
    monkeypatch.setattr("omnistage.workers.runtime.watchdog.perf_counter", clock.__next__)
    watchdog = Watchdog(3600)
    for _ in range(4):
        watchdog.start()
        watchdog.stop()
    watchdog.start_from_oldest(iter([90.0, 10.0]))
    watchdog.start_from_oldest(iter([]))
    assert timers == [3601, 3601, 3511, 0]


async def test_a_fatal_device_error_restarts_the_replica_and_other_errors_show_in_health():
    async with one("Device", inline=True) as omni:
        await outcomes(omni, ["refused"] * 30)
        assert not omni.health()["f"][0].reason
        await outcomes(omni, ["CUDA error: device-side assert triggered"] * 30)
        [replica] = omni.health()["f"]
        assert (replica.restarts, replica.reason) == (0, "its last 30 requests all failed")
        await omni.generate("fine")
        assert not omni.health()["f"][0].reason
        fatal, fine = await outcomes(omni, ["fatal", "fine"])
    assert isinstance(fatal, StageDied) and "illegal memory access" in fatal.traceback
    assert fine["f"].value == "fine"


def test_an_error_is_fatal_if_the_device_then_fails_to_synchronize(monkeypatch):
    def fail():
        raise RuntimeError("CUDA error: unknown error")

    error = RuntimeError("CUBLAS_STATUS_EXECUTION_FAILED")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    check_device(error)
    monkeypatch.setattr(torch.cuda, "synchronize", fail)
    with pytest.raises(FatalDeviceError, match="unknown error"):
        check_device(error)


async def test_a_batch_that_raised_is_tried_again_on_the_original_values():
    async with one("mark", batched=True, inline=True) as omni:
        good, bad = await outcomes(omni, [{"words": ["good"]}, {"words": ["bad"]}])
    assert good["f"].value == ["good", "end"] and isinstance(bad, StageError)


@pytest.mark.parametrize("name", ["sound", "sounds"])
async def test_non_finite_audio_fails_its_request_and_is_never_streamed(name):
    async with one(name, inline=True) as omni:
        bad, good = await outcomes(omni, [{"sample": math.nan}, {"sample": 0.5}])
        assert "the audio held NaN or infinity" in str(bad) and not isinstance(good, OmniError)
        with pytest.raises(StageError, match="NaN or infinity"):
            async with omni.stream({"sample": math.inf}) as events:
                async for event in events:
                    pytest.fail(f"it streamed {event}")


def guarded(**options):
    when = {"from": "request.prompt", "call": f"{STEPS}:allowed"}
    stages = {"f": stage("echo", when=when, **options), "plain": stage("echo", inline=True)}
    return Orchestrator({"stages": stages})


async def test_stuck_busy_and_crashing_conditions_stay_out_of_the_callers_process():
    async with guarded() as omni:
        [replica] = omni._hooks["f"].stage.replicas
        threads = threading.active_count()
        stuck = outcomes(omni, ["stuck"] * 66)
        assert (await omni.generate("fine"))["f"].value == "fine"
        assert threading.active_count() <= threads
        stuck.cancel()
        await soon(lambda: not replica.load)
        assert (await omni.generate("fine"))["f"].value == "fine"
        assert replica.health().restarts == 1  # which freed the stuck threads
        [busy] = await outcomes(omni, ["busy"], timeout=0.2)
        assert isinstance(busy, DeadlineExceeded)
        assert (await omni.generate("other", outputs=["plain"]))["plain"].value == "other"
        omni.kill()


async def test_a_file_that_the_caller_imports_shadows_none_of_its_modules(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.delitem(sys.modules, "mailbox", raising=False)
    standard = importlib.util.find_spec("mailbox").origin
    (tmp_path / "its_neighbour.py").write_text("def echo(prompt): return prompt")
    (tmp_path / "mailbox.py").write_text("from its_neighbour import echo")
    call = f"{tmp_path}/mailbox.py:echo"
    when = {"from": "request.prompt", "call": call}
    async with one("echo", call=call, when=when, inline=True) as omni:
        assert (await omni.generate("fine"))["f"].value == "fine"
    assert importlib.util.find_spec("mailbox").origin == standard


def test_the_generator_of_mps_is_among_those_that_a_request_seeds(monkeypatch):
    own = torch.Generator()
    monkeypatch.setattr(torch.mps, "_get_default_mps_generator", lambda: own)
    assert global_generators(torch.device("mps")) == [torch.default_generator, own]


@pytest.mark.parametrize(
    ("device", "dtype", "told"),
    [("cuda", torch.float32, True), ("cuda", torch.bfloat16, False), ("cpu", torch.float32, False)],
)
def test_float32_on_a_gpu_is_logged(tmp_path, caplog, device, dtype, told):
    class Linear(ModelEngine):
        open = step = close = None

    with torch.enable_grad():  # restores the mode that an engine sets
        engine = Linear(ModelOptions(model=str(tmp_path)), torch.get_num_threads())
    engine.model, engine.device = torch.nn.Linear(4, 4, dtype=dtype), torch.device(device)
    engine.on_loaded()
    assert ("`dtype: bfloat16` would halve" in caplog.text) == told


@pytest.mark.parametrize(("device", "gpus"), [(None, None), ("cuda", 1), ("cpu", None)])
async def test_on_ray_with_no_gpu_yet_a_model_waits_for_one_or_says_that_it_will_not(
    caplog, device, gpus
):
    on_ray = pytest.importorskip("omnistage.stages.launch.ray")  # placing does not start Ray
    options = TextOptions(model="ours/model", device=device)
    [rank] = on_ray.RayLauncher.for_replica(on_ray.ReplicaSpec(options, 0, ["f:0"], False))
    assert rank._group.bundle.get("GPU") == gpus
    assert ("runs on the CPU" in caplog.text) == (device is None)
