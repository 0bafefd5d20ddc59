"""Streams between stages: how they are cut, paced, ended and retried."""

import time

import pytest

from omnistage import (
    Aborted,
    Chunk,
    ConfigError,
    DeadlineExceeded,
    ItemDone,
    Orchestrator,
    Request,
    StageDied,
    StageError,
    SyncOrchestrator,
)
from omnistage.orchestrator.request import streams
from tests.support import EDGE_STEPS, edge_step, eventually, lines, together

WINDOW = 1024
PARTS = ["Dr. Hale ", "paid 3", ".50. It ", "rained! Then", " the end"]
SENTENCES = ["Dr. Hale paid 3.50.", "It rained!", "Then the end"]


IN_A_PROCESS = {"inline": False, "restart_backoff": 0.01}


def step(name, **options):
    return edge_step(name, **{"inline": True} | options)


def pair(producer, consumer, edge, a=None, b=None, outputs=None):
    inputs = {"pieces": {"from": "a.value", **edge}}
    stages = {"a": step(producer, **a or {}), "b": step(consumer, inputs=inputs, **b or {})}
    return SyncOrchestrator({"stages": stages, "outputs": outputs})


def settled(log):
    """Return how many lines a log has, once no more are added."""
    before = None
    while before != (before := len(lines(log))):
        time.sleep(0.3)
    return before


@pytest.mark.parametrize("consumer", ["collect", "relay", "collect_async", "relay_async"])
def test_any_function_reads_a_stream_before_its_producer_has_ended(consumer, tmp_path):
    gate = str(tmp_path / "gate")  # the producer ends only once the consumer has had a chunk
    with pair("say", consumer, {"stream": "sentence"}) as omni:
        result = omni.generate({"parts": PARTS, "gate": gate}, params={"b": {"gate": gate}})
        assert result["b"].value == SENTENCES and result["a"].value == PARTS
        assert omni.generate({"parts": []})["b"].value == []
        many = [{"parts": [f"Number {n}. "] * n} for n in range(100)]
        got = [result["b"].value for result in together(omni, many)]
        assert got == [[f"Number {n}."] * n for n in range(100)]


@pytest.mark.parametrize(
    ("edge", "parts", "pieces"),
    [
        ({"stream": "token"}, PARTS, PARTS),
        ({"stream": "token", "size": 2}, [*"abcde"], ["ab", "cd", "e"]),
        ({"stream": "sentence", "size": 2}, PARTS, [" ".join(SENTENCES[:2]), SENTENCES[2]]),
        ({"stream": "chunk"}, [1, None, [2]], [1, None, [2]]),
        ({"stream": "chunk", "size": 2}, [1, 2, 3], [[1, 2], [3]]),
        ({"stream": "token", "transform": f"{EDGE_STEPS}:upper"}, [*"ab"], [*"AB"]),
    ],
)
def test_an_edge_says_how_its_stream_is_cut(edge, parts, pieces):
    with pair("say", "collect", edge) as omni:
        assert omni.generate({"parts": parts})["b"].value == pieces


def test_an_output_that_was_not_streamed_is_cut_at_the_end():
    with pair("echo", "collect", {"stream": "sentence"}) as omni:
        assert omni.generate({"value": "".join(PARTS)})["b"].value == SENTENCES
        assert omni.generate({"value": None})["b"].value == []
        with pytest.raises(StageError, match=r"`stream: sentence` is for text, and a\.value"):
            omni.generate({"value": 7})


def test_a_stage_with_each_runs_on_every_chunk_and_streams_on(tmp_path):
    gate = str(tmp_path / "gate")
    stages = {
        "a": step("say"),
        "b": step(
            "upper", inputs={"text": {"from": "a.value", "stream": "sentence", "each": True}}
        ),
        "c": step("collect", inputs={"pieces": {"from": "b.value", "stream": "chunk"}}),
    }
    with SyncOrchestrator({"stages": stages}) as omni:
        request = {"parts": PARTS, "gate": gate}
        with omni.stream(request, params={"c": {"gate": gate}}) as events:
            *events, result = events
    loud = [each.upper() for each in SENTENCES]
    items = [(each.item, each.output.value) for each in events if isinstance(each, ItemDone)]
    assert items == list(enumerate(loud))
    assert [output.value for output in result["b"]] == result["c"].value == loud


@pytest.mark.parametrize("each", [False, True])
def test_a_slow_consumer_holds_back_a_chain_of_producers(each, tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "MAX_BUFFERED_BYTES", 0)  # for the moment before a reader starts
    log, gate = tmp_path / "log", tmp_path / "gate"
    source = {"from": "a.value", "stream": "chunk", "each": each}
    stages = {
        "a": step("count"),
        "b": step("echo", inputs={"value": source})
        if each
        else step("relay", inputs={"pieces": source}),
        "c": step("watch", inputs={"pieces": {"from": "b.value", "stream": "chunk"}}),
    }
    params = {"c": {"wait": str(gate), "log": str(tmp_path / "seen")}}
    with SyncOrchestrator({"stages": stages, "outputs": ["c"]}) as omni:
        with omni.generate_many([{"n": 4000, "log": str(log)}], params=params) as outcomes:
            eventually(lambda: len(lines(log)) >= WINDOW)
            assert settled(log) <= 2 * WINDOW + 2
            gate.touch()
            ((_, result),) = outcomes
        assert not result.warnings
    assert lines(tmp_path / "seen") == [*map(str, range(4000)), "closed"]


def test_text_with_no_sentence_end_does_not_fill_the_window():
    with pair("say", "collect", {"stream": "sentence", "size": 50}) as omni:
        (piece,) = omni.generate({"parts": ["la "] * 3 * WINDOW}, timeout=60)["b"].value
    assert piece.split() == ["la"] * 3 * WINDOW


def test_a_stalled_stream_ends_before_it_blocks_others_for_ever(tmp_path):
    a = {"max_batch_size": 1, "stall_timeout": 0.2}
    omni = pair("count", "relay", {"stream": "chunk"}, a=a)
    with omni, omni.stream({"log": str(tmp_path / "log")}) as unread:
        assert omni.generate({"n": 2}, timeout=60)["b"].value == [0, 1]
        with pytest.raises(DeadlineExceeded, match="stall_timeout"):
            list(unread)


def test_abort_and_failure_travel_both_ways(tmp_path):
    made, seen = tmp_path / "made", tmp_path / "seen"

    def both_end():
        eventually(lambda: lines(made)[-1:] == lines(seen)[-1:] == ["closed"])
        eventually(lambda: omni.rpc("a", "jobs") == omni.rpc("b", "jobs") == [0])
        made.unlink(), seen.unlink()

    endless, watching = {"log": str(made)}, {"log": str(seen)}
    with pair("count", "watch", {"stream": "chunk"}) as omni:
        with pytest.raises(StageError, match="a bad piece"):
            omni.generate(endless, params={"b": watching | {"fail_at": 5}})
        both_end()
        with omni.stream(endless, params={"b": watching}, request_id="r") as events:
            eventually(lambda: lines(seen))
            omni.abort("r")
            with pytest.raises(Aborted):
                list(events)
        both_end()


@pytest.mark.parametrize("optional", [False, True])
def test_a_producer_that_fails_midway_fails_its_consumer(optional, tmp_path):
    gate = str(tmp_path / "gate")
    request = {"parts": [1, 2], "gate": gate, "fail": True}
    with pair("say", "collect", {"stream": "chunk"}, a={"optional": optional}) as omni:
        with pytest.raises(StageError, match="lost its voice") as caught:
            omni.generate(request, params={"b": {"gate": gate}})
        assert ("broke off" in str(caught.value)) == optional and "b" not in caught.value.outputs
        eventually(lambda: omni.rpc("b", "jobs") == [0])


def test_a_consumer_that_has_had_enough_stops_a_producer_that_nobody_else_wants(tmp_path):
    log, params = tmp_path / "log", {"b": {"most": 3}}
    with pair("count", "collect", {"stream": "chunk"}, outputs=["b"]) as omni:
        assert omni.generate({"log": str(log)}, params=params)["b"].value == [0, 1, 2]
        eventually(lambda: lines(log)[-1] == "closed")
        result = omni.generate({"n": 3 * WINDOW}, params=params, outputs=["a", "b"], timeout=60)
        assert result["a"].value == list(range(3 * WINDOW))


@pytest.mark.parametrize("dying", ["a", "b"])
def test_a_stream_outlives_a_death_at_either_end(dying, tmp_path):
    gate, crash = str(tmp_path / "gate"), tmp_path / "crash"
    params = {"a": {"gate": gate}, "b": {"gate": gate}}
    params[dying]["crash"] = str(crash)
    with pair("say", "collect", {"stream": "sentence"}, **{dying: IN_A_PROCESS}) as omni:
        assert omni.generate({"parts": PARTS}, params=params)["b"].value == SENTENCES
        assert omni.health()[dying][0].restarts == 1


def test_large_chunks_are_sent_again_up_to_a_limit(tmp_path):
    def run(crash_at):
        params = {"b": {"crash": str(tmp_path / str(crash_at)), "crash_at": crash_at}}
        return omni.generate({"n": 100, "kib": 1024}, params=params)

    with pair("count", "collect", {"stream": "chunk"}, b=IN_A_PROCESS, outputs=["b"]) as omni:
        assert run(5)["b"].value == list(range(100))
        with pytest.raises(StageDied, match="over 64 MiB of its streamed input"):
            run(90)


@pytest.mark.parametrize("consumer", ["collect", "collect_async"])
def test_waiting_for_a_chunk_is_no_slow_step_and_blocks_no_other_call(consumer, tmp_path):
    gate, begun = tmp_path / "gate", tmp_path / "begun"
    slow = Request({"parts": [1, 2], "gate": str(gate)}, params={"b": {"gate": str(begun)}})
    timed = IN_A_PROCESS | {"step_timeout": 0.4, "retries": 0}
    omni = pair("say", consumer, {"stream": "chunk"}, b=timed)
    with omni, omni.generate_many([slow]) as outcomes:
        eventually(begun.exists)
        assert omni.generate({"parts": [3]})["b"].value == [3]
        time.sleep(0.8)
        gate.touch()
        assert next(outcomes)[1]["b"].value == [1, 2]


def test_the_caller_sees_both_stages_events_and_a_misread_stream_is_named():
    stages = {"a": step("count")}
    for name in ("relay", "misread"):
        edge = {"pieces": {"from": "a.value", "stream": "chunk"}}
        stages[name] = step(name, inputs=edge, optional=True)
    with SyncOrchestrator({"stages": stages}) as omni, omni.stream({"n": 3 * WINDOW}) as events:
        *events, result = events
    for name in ("a", "relay"):
        values = [each.value for each in events if isinstance(each, Chunk) and each.stage == name]
        assert values == list(range(3 * WINDOW))
    assert "`async for` in an async function" in result.warnings[0]


TEXT = {"type": "text", "model": "some/model"}
STREAM = {"from": "a.value", "stream": "chunk"}


@pytest.mark.parametrize(
    ("b", "message"),
    [
        (TEXT | {"inputs": {"prompt": STREAM}}, "needs its whole input; add `each: true`"),
        (step("both", inputs={"a": STREAM, "b": STREAM}), "has no other"),
        (step("both", inputs={"a": STREAM, "b": "a.value"}), "waits for 'a' to end"),
        (step("both", inputs={"a": STREAM}, when="a.value"), "waits for 'a' to end"),
        (step("echo", inputs={"value": STREAM}, batched=True), "needs `each: true`"),
        (step("echo", inputs={"value": STREAM | {"stream": "word"}}), "unknown stream 'word'"),
        (step("echo", inputs={"value": STREAM | {"from": "a.value.0"}}), "streams a.value"),
        (step("echo", inputs={"value": STREAM | {"from": "t.usage"}}), "streams t.text"),
        (step("echo", inputs={"value": STREAM | {"from": "request.x"}}), "is there whole"),
        (step("echo", inputs={"value": {"from": "a.value", "size": 2}}), "without `stream`"),
        (step("echo", inputs={"value": {"from": "a.value", "strem": 1}}), "did you mean 'stream'"),
    ],
)
def test_a_stream_that_cannot_work_is_refused_before_anything_loads(b, message):
    with pytest.raises(ConfigError, match=r"stages\.b") as caught:
        Orchestrator({"stages": {"a": step("count"), "t": TEXT, "b": b}})
    assert message in str(caught.value)
