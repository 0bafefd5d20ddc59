"""Sleep and wake, on text and diffusion stages."""

import asyncio
import shutil

import psutil
import pytest

from omnistage import (
    DeadlineExceeded,
    InvalidRequest,
    Orchestrator,
    StageAsleep,
    SyncOrchestrator,
)
from tests.support import SMOL, distance, function, one, soon, states
from tests.support.painter import PAINTING, UNBATCHED, painter, picture
from tests.support.text import SMALL_VOCAB, save_tiny
from tests.support.text_lora import KINDS, save_adapter, tokens, writer


@pytest.mark.anyio
async def test_sleep_finishes_running_queued_and_upstream_work_before_it_answers(tmp_path):
    stages = {
        "gate": function("gated_echo", inline=True),
        "p": PAINTING | {"max_batch_size": 2, "inputs": {"prompt": "gate.value"}},
    }
    async with Orchestrator({"stages": stages, "max_active": 6}) as omni:

        def ask(gate):
            params = {"gate": {"gate": str(gate)}, "p": {"num_inference_steps": 2}}
            return asyncio.create_task(omni.generate("noon sky", params=params))

        requests = [ask(tmp_path) for _ in range(9)] + [ask(tmp_path / "later")]
        await asyncio.sleep(0)
        sleep = asyncio.create_task(omni.sleep("p", level=2))
        await asyncio.gather(*requests[:-1])
        with pytest.raises(StageAsleep, match="stage 'p' is going to sleep"):
            await ask(tmp_path)
        assert not sleep.done()
        (tmp_path / "later").touch()
        (ack,) = await sleep
        assert requests[-1].done() and requests[-1].result()["p"].images
        assert (ack.stage, ack.replica, ack.asleep) == ("p", 0, ["weights"])


@pytest.mark.anyio
async def test_a_sleep_that_runs_out_of_time_changes_nothing():
    async with Orchestrator({"stages": {"p": PAINTING}}) as omni:
        async with omni.stream("dawn", params={"p": {"num_inference_steps": 100_000}}) as events:
            await anext(events)
            with pytest.raises(DeadlineExceeded, match="nothing was changed"):
                await omni.sleep("p", timeout=0.1)
            assert states(omni, "p") == ["ready"] and (await omni.generate("noon"))["p"].images
            sleep = asyncio.create_task(omni.sleep("p"))
            await asyncio.sleep(0)
            sleep.cancel()  # it goes on without its caller
        await soon(lambda: states(omni, "p") == ["asleep"])


@pytest.mark.parametrize(
    ("level", "options"),
    [
        (1, {"prompt_cache_memory": "1MB"}),
        (2, {"cache": "first_block", **UNBATCHED}),
        (2, {"quantization": {"transformer": "int8"}, **UNBATCHED}),
        (2, {"load_format": "dummy", **UNBATCHED}),
    ],
)
def test_a_sleeping_painter_refuses_clearly_and_wakes_as_it_was(level, options):
    with painter(**options) as omni:
        before = picture(omni)
        omni.sleep("p", level=level)
        assert states(omni, "p") == ["asleep"]
        with pytest.raises(StageAsleep, match=r"stage 'p' is asleep \(weights\): call wake_up"):
            picture(omni)
        assert [omni.wake_up("p")[0].asleep for _ in range(2)] == [[], []]
        assert distance(picture(omni), before) == 0


def test_a_writer_wakes_tag_by_tag_with_its_adapter_and_the_room_for_its_cache(tmp_path):
    model = save_tiny("Qwen3", tmp_path / "model", vocab_size=SMALL_VOCAB)
    adapter = save_adapter(model, tmp_path / "a", **KINDS["head"])
    with writer(model) as omni:
        omni.add_lora("w", "a", adapter)
        before = tokens(omni), tokens(omni, "a")
        for level in (1, 2, 1):
            assert omni.rpc("w", "sleep", level=level)[0].asleep == ["weights", "kv_cache"]
        with pytest.raises(StageAsleep, match="add_lora needs its weights"):
            omni.add_lora("w", "b", adapter)
        assert omni.wake_up("w", tags=["weights"])[0].asleep == ["kv_cache"]
        omni.add_lora("w", "b", adapter)
        omni.restart("w")
        with pytest.raises(StageAsleep, match=r"asleep \(kv_cache\)"):
            tokens(omni)
        omni.wake_up("w", "kv_cache")
        assert (tokens(omni), tokens(omni, "a"), tokens(omni, "b")) == (*before, before[1])
        (cache,) = omni.rpc("w", "kv_cache_bytes")
        omni.sleep("w", 2)
        assert omni.rpc("w", "kv_cache_bytes") == [0]
        omni.wake_up("w")
        assert omni.rpc("w", "kv_cache_bytes") == [cache] != [0]
        assert (tokens(omni), tokens(omni, "a")) == before


def test_a_stage_stays_asleep_rather_than_wake_with_other_weights(tmp_path):
    model = save_tiny("Qwen3", tmp_path / "model", vocab_size=SMALL_VOCAB)
    with writer(model) as omni:
        before = tokens(omni)
        omni.sleep("w", 2)
        shutil.move(model, tmp_path / "kept")
        save_tiny("Qwen3", model, lambda own: own.model.norm.weight.data.neg_(), SMALL_VOCAB)
        with pytest.raises(InvalidRequest, match=r"no longer has.*differ: model\.norm\.weight$"):
            omni.wake_up("w")
        assert states(omni, "w") == ["asleep"]
        shutil.rmtree(model)
        shutil.move(tmp_path / "kept", model)
        omni.wake_up("w")
        assert tokens(omni) == before


def test_an_optional_stage_that_sleeps_is_skipped_with_a_warning():
    stages = {"p": PAINTING | UNBATCHED | {"optional": True}, "f": function("echo", inline=True)}
    with SyncOrchestrator({"stages": stages}) as omni:
        omni.sleep("p")
        result = omni.generate("noon")
        assert list(result) == ["f"] and "stage 'p' is asleep" in result.warnings[0]
        for call, told in [
            (lambda: omni.sleep("p", level=3), "level: expected an integer from 1 to 2"),
            (lambda: omni.wake_up("p", tags=["weight"]), "did you mean 'weights'"),
            (lambda: omni.wake_up("p", tags=[]), "unknown tag"),
            (lambda: omni.sleep("f"), "a function stage has no sleep"),
            (lambda: omni.rpc("p", "sleep", depth=2), "unexpected keyword argument 'depth'"),
            (lambda: omni.rpc("p", "wakeup"), "did you mean 'wake_up'"),
            (lambda: omni.rpc("p", "_spool_files"), "unknown method"),
        ]:
            with pytest.raises(InvalidRequest, match=told):
                call()


def test_a_function_stage_keeps_its_own_methods_of_the_same_names():
    with SyncOrchestrator(one("Sleeper", inline=True)) as omni:
        assert omni.rpc("f", "sleep", 3) == [3] and omni.rpc("f", "stop_profile") == ["mine"]


@pytest.mark.system
@pytest.mark.real_processes
def test_deep_sleep_gives_the_weights_memory_back_to_the_system():
    with writer(SMOL, inline=False) as omni:
        before, (replica,) = tokens(omni), omni.health()["w"]
        process, weights = psutil.Process(replica.pid), replica.ranks[0].weight_bytes
        (light,) = omni.sleep("w", 1)
        dozing = process.memory_info().rss
        (deep,) = omni.sleep("w", 2)
        asleep = process.memory_info().rss
        assert dozing - asleep > 0.9 * weights
        assert (light.held_bytes, deep.held_bytes) == pytest.approx((dozing, asleep), rel=0.02)
        assert deep.freed_bytes == pytest.approx(dozing - asleep, rel=0.05)
        omni.wake_up("w")
        assert tokens(omni) == before
