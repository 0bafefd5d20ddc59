"""The events of /v1/realtime, on stages that have no model unless the claim is about one."""

import itertools
import json

import numpy as np
import pytest
from PIL import Image

from omnistage import Audio
from tests.support import eventually
from tests.support.audio import encoded
from tests.support.live import cough, silence, speech
from tests.support.realtime import b64, deltas, message, realtime, sound
from tests.support.server import embedded, png, url_of
from tests.support.tools import CALL, save_caller, saying
from tests.support.voice_steps import CLAUSES, STORY, agent, noted, said

TRANSCRIBED = "conversation.item.input_audio_transcription.completed"
MANUAL = {"input": {"turn_detection": None}}


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("realtime") / "log"


@pytest.fixture(scope="module")
def server(log):
    config = agent(log, top={"sessions": {"max_history": "2MiB"}})
    config["serve"]["allow_paths_in"] = ["writer.gate"]
    with embedded(config) as running:
        yield running


@pytest.fixture
def client(server, log):
    log.write_text("")
    with realtime(server, "?model=pipeline") as connected:
        yield connected


def kinds(events):
    """Return the events' types in order, without the deltas."""
    return [e["type"] for e in events if not e["type"].endswith(".delta")]


def test_a_spoken_turn_has_the_protocols_events_in_order(client):
    client.say(speech("short", 1))
    events = client.until("response.done")
    assert kinds(events) == [
        *(f"input_audio_buffer.{n}" for n in ("speech_started", "speech_stopped", "committed")),
        *("conversation.item.added", "conversation.item.done", TRANSCRIBED, "response.created"),
        *("response.output_item.added", "conversation.item.added", "response.content_part.added"),
        *("response.output_audio.done", "response.output_audio_transcript.done"),
        *("response.content_part.done", "response.output_item.done", "conversation.item.done"),
        "response.done",
    ]
    question = events[0]["item_id"]
    assert client.retrieve(question)["content"] == [{"type": "input_audio", "transcript": "short"}]
    assert [e.get("previous_item_id") for e in events if "item.added" in e["type"]][-1] == question
    assert "".join(deltas(events, "output_audio_transcript")) == STORY
    assert len(sound(events)) / 48_000 == pytest.approx(len("".join(CLAUSES)) / 10, abs=0.01)
    assert events[-1]["response"]["status"] == "completed"
    assert len({event["event_id"] for event in events}) == len(events)


def test_a_truncated_answer_keeps_the_clauses_that_had_begun(client, log):
    client.update(instructions="Be brief.")
    client.say(speech("short", 1))
    (answer,) = client.until("response.done")[-1]["response"]["output"]
    client.say(speech("long"))
    client.until("input_audio_buffer.speech_started")
    place = {"item_id": answer["id"], "content_index": 0, "audio_end_ms": 900}
    client.ask("conversation.item.truncate", "conversation.item.truncated", **place)
    assert client.retrieve(answer["id"])["content"][0]["transcript"] == CLAUSES[0]
    client.say(silence(1))
    client.until("response.done")
    assert said(noted(log, "writer")[-1]["messages"]) == ["Be brief.", "short", CLAUSES[0], "long"]


@pytest.mark.parametrize("reason", ["turn_detected", "client_cancelled"])
def test_speech_or_the_client_cancels_a_response(server, client, tmp_path, reason):
    client.update(params={"writer": {"gate": str(tmp_path / "never")}})
    client.type("Hello.")
    client.ask("response.create", "response.output_audio.delta")
    busy = client.ask("response.create", "error")["error"]
    assert busy["code"] == "conversation_already_has_active_response"
    client.say(speech("short")) if reason == "turn_detected" else client.send("response.cancel")
    response = client.until("response.done")[-1]["response"]
    assert (response["status"], response["status_details"]["reason"]) == ("cancelled", reason)
    assert response["output"][0]["status"] == "incomplete"
    assert client.ask("response.cancel", "error")["error"]["code"] == "response_cancel_not_active"
    eventually(lambda: server.load()["requests"] == 0)


def test_a_cough_gets_no_response(client):
    client.update(params={"listener": {"says": "(coughs)"}})
    client.say(cough())
    events = client.until(TRANSCRIBED)
    assert events[-1]["transcript"] == "" and kinds(events).count("conversation.item.added") == 1
    client.send("input_audio_buffer.clear")
    assert kinds(client.until("input_audio_buffer.cleared")) == ["input_audio_buffer.cleared"]


def test_manual_commits_take_all_the_audio_since_the_last_clear(client, log):
    assert client.update(audio=MANUAL)["session"]["audio"]["input"]["turn_detection"] is None
    empty = client.ask("input_audio_buffer.commit", "error")["error"]
    assert empty["code"] == "input_audio_buffer_commit_empty"
    client.say(silence(5))
    client.send("input_audio_buffer.clear")
    data = speech("short", 2).pcm().tobytes()
    for part in (data[:1001], data[1001:]):  # The cut is within a sample.
        client.send("input_audio_buffer.append", audio=b64(part))
    client.send("input_audio_buffer.commit")
    events = client.respond(output_modalities=["text"], metadata={"client_event_id": "7"})
    assert "input_audio_buffer.speech_started" not in kinds(events)
    assert "".join(deltas(events, "output_text")) == STORY and not sound(events)
    assert events[-1]["response"]["metadata"] == {"client_event_id": "7"}
    assert noted(log, "listener")[0]["seconds"] == pytest.approx(len(data) / 48_000, abs=0.01)
    assert sound(client.respond()), "a response's settings are its own"


@pytest.mark.parametrize(("law", "codec"), [("pcmu", "mulaw"), ("pcma", "alaw")])
def test_g711_goes_in_and_comes_out(client, law, codec):
    client.type("Hello.")
    expected = Audio(np.frombuffer(sound(client.respond()), "<i2") / 32768, 24_000).mono(8000)
    format = {"format": {"type": f"audio/{law}"}}
    client.update(audio={"input": format, "output": format})
    data = encoded(speech("long", 1, 8000).samples[None], 8000, codec, f"pcm_{codec}")
    client.send("input_audio_buffer.append", audio=b64(data))
    assert client.until(TRANSCRIBED)[-1]["transcript"] == "long"
    answer = sound(client.until("response.done"))
    wav = encoded(np.zeros((1, len(answer))), 8000, "wav", f"pcm_{codec}")
    start = wav.index(b"data") + 8
    decoded = Audio.read(wav[:start] + answer + wav[start + len(answer) :]).samples
    assert len(decoded) == pytest.approx(len(expected), abs=40)
    assert np.abs(decoded[:-40] - expected[: len(decoded) - 40]).mean() < 0.01


def test_items_are_inserted_retrieved_and_deleted(client, log):
    client.type("second", id="b")
    assert client.type("first", "assistant", "root", id="a")["previous_item_id"] is None
    assert client.type("gone", previous="a", id="c")["previous_item_id"] == "a"
    client.ask("conversation.item.delete", "conversation.item.deleted", item_id="c")
    missing = client.ask("conversation.item.retrieve", "error", item_id="c")["error"]
    assert missing["code"] == "item_retrieve_invalid_item_id"
    assert client.retrieve("a")["content"] == [{"type": "output_text", "text": "first"}]
    parts = [{"type": "input_audio", "audio": b64(speech("short").pcm().tobytes())}]
    client.send("conversation.item.create", item=message("") | {"content": parts})
    assert TRANSCRIBED in kinds(client.respond())
    assert said(noted(log, "writer")[-1]["messages"]) == ["first", "second", "short"]


def test_a_response_outside_the_conversation_leaves_no_trace(client, log):
    client.type("kept", id="a")
    given = [{"type": "item_reference", "id": "a"}, message("aside")]
    events = client.respond(conversation="none", input=given, instructions="Classify.")
    assert not any(kind.startswith("conversation.") for kind in kinds(events))
    client.respond()
    asked = [said(each["messages"]) for each in noted(log, "writer")]
    assert asked == [["Classify.", "kept", "aside"], ["kept"]]


def test_a_transcription_session_transcribes_each_turn_and_never_answers(server, log):
    with realtime(server, "?intent=transcription") as client:
        assert client.created["session"]["type"] == "transcription"
        asked = {"model": "gpt-4o-transcribe", "language": "de"}
        client.update(type="transcription", audio={"input": {"transcription": asked}})
        client.say(Audio.join([speech("short", 1), speech("long", 1)] * 6))
        events = [event for _ in range(12) for event in client.until(TRANSCRIBED)]
        heard = [event for event in events if event["type"] == TRANSCRIBED]
        assert [event["transcript"] for event in heard] == ["short", "long"] * 6
        ids = [event["item_id"] for event in events if event["type"].endswith("committed")]
        assert [event["item_id"] for event in heard] == ids
        assert "has no responses" in client.ask("response.create", "error")["error"]["message"]
    assert noted(log, "listener")[-1]["language"] == "de"


def test_the_session_echoes_what_is_in_effect_and_warns_of_the_rest(client, log):
    detection = {"type": "semantic_vad", "eagerness": "low", "create_response": False}
    input = {"turn_detection": detection, "noise_reduction": {"type": "near_field"}}
    client.update(audio={"input": input})
    event = client.update(audio={"output": {"voice": "marin", "speed": 2}}, tracing="auto")
    assert event["warnings"] == ["noise_reduction: the sound is not filtered"]
    echoed = event["session"]["audio"]["input"]["turn_detection"]
    assert echoed["silence_duration_ms"] == 1000 and echoed["interrupt_response"] is True
    client.update(**event["session"])  # Clients send the session back.
    client.say(Audio.join([speech("short", 0.6), speech("short", 1.5)]))
    assert client.until(TRANSCRIBED)[-1]["transcript"] == "long"
    assert len(sound(client.respond())) / 48_000 == pytest.approx(len("".join(CLAUSES)) / 20, 0.01)


def test_a_failed_stage_fails_one_response_or_transcript(client):
    client.type("refuse")
    details = client.respond()[-1]["response"]["status_details"]
    assert details["type"] == "failed" and "not this one" in details["error"]["message"]
    client.update(params={"listener": {"says": "raise"}})
    client.say(speech("short", 1))
    client.until("conversation.item.input_audio_transcription.failed")
    client.type("again")
    assert client.respond()[-1]["response"]["status"] == "completed"


def update(**session):
    return {"type": "session.update", "session": session}


def create(item, **fields):
    return {"type": "conversation.item.create", "item": item, **fields}


PICTURE = {"type": "input_image", "image_url": url_of(png(Image.new("RGB", (2, 2))))}
MALFORMED = [
    ("{", "not a JSON object"),
    ("[1]", "not a JSON object"),
    (b"\xff\x00", "not a JSON object"),
    ('{"a":' * 100 + "1" + "}" * 100, "nests deeper"),
    ({}, "unknown event type"),
    ({"type": "response.creat"}, "did you mean 'response.create'"),
    ({"type": "input_audio_buffer.append"}, "missing `audio`"),
    ({"type": "input_audio_buffer.append", "audio": "not base64!"}, "it is not base64"),
    ({"type": "conversation.item.truncate", "item_id": "a", "audio_end_ms": 1}, "only a spoken"),
    ({"type": "conversation.item.delete", "item_id": "z"}, "has no item 'z'"),
    ({"type": "response.create", "response": {"instructions": 1}}, "instructions"),
    (update(modalities=["text"]), "output_modalities"),
    (update(model="gpt-realtime"), "there is no model"),
    (update(instructions="lost", audio={"output": {"voice": "bob"}}), "voice: 'bob'"),
    (update(audio={"input": {"format": {"type": "audio/pcm", "rate": 16000}}}), "rate 24000"),
    (update(audio={"input": {"turn_detection": {"threshold": 2}}}), "threshold"),
    (update(max_output_tokens=5), "unknown argument 'max_tokens'"),
    (update(tools=[{"type": "mcp"}]), "runs no tools"),
    (update(params={"writer": {"sais": "x"}}), "did you mean 'says'"),
    (update(params={"voice": {"text": "x"}, "nobody": {}}), "unknown stage"),
    (update(params=[1]), "params"),
    (update(instructions="x" * 2**21), "over sessions.max_history"),
    (update(params={"voice": {"log": "/tmp/x"}}), "allow_paths_in"),
    (update(inputs={"nothing": 1}), "unknown input"),
    (create(message("x") | {"id": "a"}), "already has an item"),
    (create(message("x"), previous_item_id="z"), "has no item 'z'"),
    (create({"type": "function_call_output"}), "lacks one of its fields"),
    (create({"type": "function_call", "name": "f", "arguments": "{"}), "no JSON object"),
    (create(message("") | {"content": [PICTURE]}), "reads no pictures"),
]


def test_a_malformed_event_gets_an_error_and_changes_nothing(client, log):
    client.type("Hello.", id="a")
    for number, (event, problem) in enumerate(MALFORMED):
        id = str(number) if isinstance(event, dict) else None
        client.socket.send(json.dumps(event | {"event_id": id}) if id else event)
        (error,) = (each["error"] for each in client.until("error"))
        assert problem in error["message"] and error["event_id"] == id, event
        assert error["type"] == "invalid_request_error"
    assert client.respond()[-1]["response"]["status"] == "completed"
    assert said(noted(log, "writer")[-1]["messages"]) == ["Hello."]


def test_a_language_model_calls_a_tool_and_reads_its_result(tmp_path):
    model, tokenizer = save_caller(tmp_path)
    config = {"stages": {"w": {"type": "text", "model": model, "max_model_len": 900}}}
    schema = {"type": "object", "properties": {"city": {"type": "string"}}}
    with embedded(config) as server, realtime(server) as client:
        assert client.created["session"]["output_modalities"] == ["text"]
        client.update(tools=[{"type": "function", "name": "weather", "parameters": schema}])
        client.type("Is it cold?")
        with saying(tokenizer, CALL):
            events = client.respond(tool_choice="required", parallel_tool_calls=False)
        steps = [(e["type"], e.get("item", {}).get("status")) for e in events if "delta" not in e]
        assert steps[1:-1] == [
            ("response.output_item.added", "in_progress"),
            ("conversation.item.added", "in_progress"),
            ("response.function_call_arguments.done", None),
            ("response.output_item.done", "completed"),
            ("conversation.item.done", "completed"),
        ]
        (made,) = events[-1]["response"]["output"]
        assert (made["name"], json.loads(made["arguments"])) == ("weather", {"city": "Oslo"})
        result = {"type": "function_call_output", "call_id": made["call_id"], "output": "Snow."}
        client.send("conversation.item.create", item=result)
        with saying(tokenizer, "It snows a great deal there.") as prompts:
            response = client.respond(max_output_tokens=3)[-1]["response"]
        assert (
            prompts[0].index("Is it cold?") < prompts[0].index("Oslo") < prompts[0].index("Snow.")
        )
        assert response["status_details"]["reason"] == "max_output_tokens"
        assert response["usage"]["output_tokens"] == 3
        assert (
            "no transcriber"
            in client.ask("input_audio_buffer.append", "error", audio="AAAA")["error"]["message"]
        )

        for number in itertools.count():
            client.type(f"Question {number}. " * 20)
            if warnings := client.respond(max_output_tokens=2)[-1].get("warnings"):
                break
        assert "outgrew the model's context" in warnings[0]
        client.type("Too long now. " * 120)
        details = client.respond(truncation="disabled")[-1]["response"]["status_details"]
        assert details["error"]["code"] == "context_length_exceeded"
