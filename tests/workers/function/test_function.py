"""Functions, classes and generators as stages. Most run inline, as no claim is about a process."""

import asyncio

import numpy as np
import pytest
from PIL import Image

from omnistage import (
    Chunk,
    ConfigError,
    InvalidRequest,
    Orchestrator,
    Preview,
    Progress,
    Result,
    StageDone,
    StageError,
    TextDelta,
)
from omnistage.transport.codec import Codec
from omnistage.workers.function import engine
from tests.support import STEPS, eventually, lines, one
from tests.support.faults import fragile, outcomes

pytestmark = pytest.mark.anyio


def inline(name, **options):
    return one(name, inline=True, **options)


async def values(omni, requests):
    calls = (omni.generate(inputs, params={"f": params}) for inputs, params in requests)
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    return [each["f"].value if isinstance(each, Result) else each for each in outcomes]


async def test_a_function_gets_inputs_over_defaults_and_none_is_a_value():
    async with Orchestrator(inline("keywords", defaults={"a": 1, "b": 2, "c": 3})) as omni:
        result = await omni.generate({"a": "input"}, params={"f": {"b": None}})
    assert result["f"].value == {"a": "input", "b": None, "c": 3}


async def test_a_class_keeps_its_state():
    async with Orchestrator(inline("Counter", init_kwargs={"start": 10})) as omni:
        assert await values(omni, [({}, {}), ({"by": 5}, {})]) == [11, 16]


async def test_async_calls_run_side_by_side_and_an_abort_cancels_one():
    async with Orchestrator(inline("Barrier", init_kwargs={"parties": 3})) as omni:
        assert await values(omni, [(word, {}) for word in "abc"]) == ["a", "b", "c"]
        async with omni.stream("left waiting"):
            while await omni.rpc("f", "waiting") != [1]:  # until the call has reached its await
                await asyncio.sleep(0.01)
        assert await omni.rpc("f", "was_cancelled", timeout=20) == [True]


async def test_quick_generators_share_frames_and_one_that_raises_fails_alone(monkeypatch):
    frame, sizes = Codec.frame, []
    monkeypatch.setattr(engine, "QUICK_S", 60)
    monkeypatch.setattr(
        Codec, "frame", lambda self, own: sizes.append(len(own)) or frame(self, own)
    )

    async def read(**inputs):
        async with omni.stream(inputs) as events:
            return [event.value async for event in events if isinstance(event, Chunk)]

    async with Orchestrator(inline("count_until")) as omni:
        streams = [read(n=300, fails_at=100 if at == 3 else None) for at in range(8)]
        outcomes = await asyncio.gather(*streams, return_exceptions=True)
    assert isinstance(outcomes.pop(3), StageError) and outcomes == [[*range(300)]] * 7
    assert len(sizes) < 400


@pytest.mark.parametrize("name", ["count", "count_async"])
async def test_a_generator_streams_each_item_in_order(name):
    async with Orchestrator(inline(name)) as omni, omni.stream({"n": 3000}) as events:
        *chunks, done, result = [event async for event in events]
    assert chunks == [Chunk(n, "f") for n in range(3000)]
    assert isinstance(done, StageDone) and result["f"].value == list(range(3000))


async def test_a_generator_may_yield_events_and_return_a_value():
    async with Orchestrator(inline("narrate")) as omni, omni.stream({}) as events:
        *seen, _, result = [event async for event in events]
    assert seen == [
        Progress(1, 2, "f"),
        Preview([Image.new("L", (2, 2))], "f"),
        TextDelta("a", "f"),
    ]
    assert result["f"].value == "end"


async def test_generators_take_turns_and_an_abort_closes_one(tmp_path):
    async with Orchestrator(inline("forever")) as omni, omni.stream({}) as first:
        async with omni.stream({"closed": str(tmp_path / "closed")}) as second:
            assert await anext(first) == await anext(second) == Chunk("tick", "f")
        assert await omni.rpc("f", "jobs") == [1]
        eventually((tmp_path / "closed").exists)


async def test_a_burst_shares_one_batch_of_a_function_that_takes_time():
    async with Orchestrator(inline("count_slowly", batched=True)) as omni:
        for _ in range(3):
            assert await values(omni, [({"number": n}, {}) for n in range(64)]) == [64] * 64


async def test_a_batched_function_gets_lists_grouped_by_parameters():
    async with Orchestrator(inline("double_all", batched=True, max_batch_size=3)) as omni:
        requests = [({"number": n}, {"factor": factor}) for n, factor in enumerate([2, 10, 2])]
        assert await values(omni, requests) == [[0, 2], [10, 1], [4, 2]]
        sizes = [size for _, size in await values(omni, [({"number": n}, {}) for n in range(5)])]
        assert sizes == [3, 3, 3, 2, 2]


async def test_one_raising_request_does_not_fail_its_batch():
    async with Orchestrator(inline("double_all", batched=True)) as omni:
        a, unlucky, b = await values(omni, [({"number": n}, {}) for n in (1, 13, 2)])
    assert (a[0], b[0]) == (2, 4)
    assert isinstance(unlucky, StageError) and "unlucky" in str(unlucky)


async def test_a_batch_with_a_row_missing_gives_nobody_a_row():
    async with Orchestrator(
        inline("double_all", batched=True, defaults={"lose_one": True})
    ) as omni:
        errors = await values(omni, [({"number": n}, {}) for n in range(4)])
    assert all("returned 3 rows for 4 requests" in str(error) for error in errors)


async def test_bad_requests_fail_alone():
    prompts = ["raise", "refuse", "unsendable", lambda: 0, "fine"]
    async with Orchestrator(inline("act")) as omni:
        raised, refused, out, into, fine = await values(
            omni, [({"prompt": p}, {}) for p in prompts]
        )
    assert isinstance(raised, StageError) and "ZeroDivisionError" in raised.traceback
    assert isinstance(refused, InvalidRequest) and "not this one" in str(refused)
    assert isinstance(out, StageError) and "output.value.rows[1] (object)" in str(out)
    assert isinstance(into, InvalidRequest) and "inputs.prompt (function)" in str(into)
    assert fine == "fine"


async def test_large_values_stay_right_while_segments_are_reused():
    async with Orchestrator(one("echo")) as omni:
        kept = {}
        for number in range(120):
            result = await omni.generate({"prompt": np.full(100_000, number)})
            if number % 10 == 0:
                kept[number] = result["f"].value
    assert all((array == number).all() for number, array in kept.items())


@pytest.mark.parametrize(
    ("config", "told"),
    [
        (inline("ecko"), "did you mean 'echo'"),
        (inline("echo", init_kwargs={"a": 1}), "not a class"),
        (inline("shout", defaults={"marc": "?"}), "stages.f.defaults.*did you mean 'mark'"),
        (inline("shout", inputs={"txt": "request.prompt"}), "stages.f.inputs.*did you mean 'text'"),
    ],
)
async def test_a_config_that_does_not_fit_the_function_is_refused_at_start(config, told):
    with pytest.raises(ConfigError, match=told):
        await Orchestrator(config).start()


async def test_a_module_on_the_callers_path_can_be_called(tmp_path, monkeypatch):
    (tmp_path / "my_steps.py").write_text("def twice(prompt): return 2 * prompt")
    monkeypatch.syspath_prepend(tmp_path)
    async with Orchestrator(
        {"stages": {"f": {"type": "function", "call": "my_steps:twice"}}}
    ) as omni:
        assert (await omni.generate("ab"))["f"].value == "abab"


async def test_out_of_memory_halves_the_batch_and_it_grows_back(tmp_path, monkeypatch):
    # Each burst is then one frame.
    monkeypatch.setattr("omnistage.orchestrator.replicas.replica.QUICK_S", 0)
    log = tmp_path / "log"
    async with Orchestrator(inline("fits", batched=True, defaults={"log": log})) as omni:

        async def batches(weights, room):
            log.unlink(missing_ok=True)
            got = await values(omni, [({"weight": w}, {"room": room}) for w in weights])
            return got, list(map(int, lines(log)))

        (huge, *rest), _ = await batches([100, *[1] * 7], room=50)
        assert isinstance(huge, StageError) and "MemoryError" in str(huge) and rest == [1] * 7
        assert await batches([1] * 8, room=50) == ([1] * 8, [8])  # it was that request's fault
        assert await batches([1] * 16, room=5) == ([1] * 16, [16, 8, 4, 4, 8, 4, 4])
        assert await batches([1] * 16, room=5) == ([1] * 16, [4] * 4)
        assert max((await batches([1] * 1000, room=50))[1]) > 4


async def test_a_batch_key_groups_requests_and_one_that_raises_fails_its_own_request():
    async with Orchestrator(
        inline("with_neighbours", batched=True, batch_key=f"{STEPS}:sign")
    ) as omni:
        a, b, raised, unhashable, c = await values(
            omni, [({"number": n}, {}) for n in (1, -1, 0, 99, 2)]
        )
    assert (a, b, c) == ([1, 2], [-1], [1, 2])
    assert "zero has no sign" in str(raised) and "unhashable" in str(unhashable)


async def test_an_event_with_a_wrong_field_fails_its_request_and_not_the_stage():
    async with Orchestrator(inline("wrong_event")) as omni, omni.stream({}) as events:
        with pytest.raises(StageError, match="Progress has a field of the wrong type"):
            await anext(events)
        assert omni.health()["f"][0].restarts == 0


async def test_a_batch_that_raised_is_tried_again_on_the_original_values():
    async with fragile("mark", batched=True, inline=True) as omni:
        good, bad = await outcomes(omni, [{"words": ["good"]}, {"words": ["bad"]}])
    assert good["f"].value == ["good", "end"] and isinstance(bad, StageError)


async def test_a_failed_requests_inputs_are_freed_at_once():
    async with Orchestrator(one("Refuser")) as omni:
        for _ in range(3):
            with pytest.raises(StageError, match="on purpose") as caught:
                await omni.generate({"array": np.zeros(3)})
            assert "in __call__" in caught.value.traceback
        assert await omni.rpc("f", "alive") == [0]
