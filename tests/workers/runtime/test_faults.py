"""What a worker does about stuck steps, device errors and damaged outputs."""

import math
import signal

import pytest
import torch

from omnistage import OmniError, StageDied, StageError
from omnistage.stages.options.common import ModelOptions
from omnistage.workers.model.engine import ModelEngine, global_generators
from omnistage.workers.runtime.device.errors import FatalDeviceError, check_device
from omnistage.workers.runtime.watchdog import Watchdog
from tests.support.faults import fragile, outcomes

pytestmark = pytest.mark.anyio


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
    async with fragile("Device", inline=True) as omni:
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


@pytest.mark.parametrize("name", ["sound", "sounds"])
async def test_non_finite_audio_fails_its_request_and_is_never_streamed(name):
    async with fragile(name, inline=True) as omni:
        bad, good = await outcomes(omni, [{"sample": math.nan}, {"sample": 0.5}])
        assert "the audio held NaN or infinity" in str(bad) and not isinstance(good, OmniError)
        with pytest.raises(StageError, match="NaN or infinity"):
            async with omni.stream({"sample": math.inf}) as events:
                async for event in events:
                    pytest.fail(f"it streamed {event}")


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
