"""No order of events breaks a session, leaves a response open, or leaks a request."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omnistage import Audio
from tests.support import eventually
from tests.support.live import silence, speech
from tests.support.realtime import b64, message, realtime
from tests.support.server import embedded
from tests.support.voice_steps import agent

DETECTIONS = [None, {}, {"interrupt_response": False}, {"create_response": False}]
STEPS = [
    *("speak", "pause", "silence", "commit", "clear", "type", "sound", "call"),
    *("respond", "aside", "cancel", "truncate", "delete", "retrieve", "read", "transcribe"),
    *range(len(DETECTIONS)),
]


@pytest.fixture(scope="module")
def server():
    config = agent(writer={"speculative": True}, top={"sessions": {"max_history": "512KiB"}})
    with embedded(config) as running:
        yield running


def take(client, step, ids):
    id, create = ids[-1] if ids else "none", "conversation.item.create"
    match step:
        case "speak":
            client.say(Audio(speech("long").samples[:12_000], 24_000))
        case "pause" | "silence":
            client.say(silence(0.2 if step == "pause" else 0.7))
        case "commit" | "clear":
            client.send(f"input_audio_buffer.{step}")
        case "type":
            client.send(create, item=message("typed"), previous_item_id="root" if ids else None)
        case "sound":
            part = {"type": "input_audio", "audio": b64(silence(0.1).pcm().tobytes())}
            client.send(create, item=message("") | {"content": [part]})
        case "call":
            client.send(create, item={"type": "function_call_output", "call_id": "c", "output": ""})
        case "respond" | "aside":
            conversation = "auto" if step == "respond" else "none"
            client.send("response.create", response={"conversation": conversation})
        case "cancel":
            client.send("response.cancel")
        case "truncate":
            client.send("conversation.item.truncate", item_id=id, audio_end_ms=500)
        case "delete" | "retrieve":
            client.send(f"conversation.item.{step}", item_id=id)
        case "transcribe":
            client.send("session.update", session={"type": "transcription"})
        case int():
            audio = {"input": {"turn_detection": DETECTIONS[step]}}
            client.send("session.update", session={"type": "realtime", "audio": audio})


@settings(max_examples=60)
@given(st.lists(st.sampled_from(STEPS), min_size=4, max_size=25))
def test_every_response_and_transcript_ends_whatever_the_client_does(server, steps):
    events = []

    def count(kind):
        return sum(event["type"].endswith(kind) for event in events)

    def catch_up():
        client.send("the end", event_id="end")
        while not (events and events[-1].get("error", {}).get("event_id") == "end"):
            events.extend(client.until("error"))
        events.pop()

    with realtime(server) as client:
        for step in steps:
            if step == "read":
                catch_up()
            take(client, step, [event["item"]["id"] for event in events if "item" in event])

        def has_settled():
            catch_up()
            transcribed = count("transcription.completed") >= count("buffer.committed")
            return transcribed and count("response.created") == count("response.done")

        eventually(has_settled)
    assert {e["error"]["type"] for e in events if e["type"] == "error"} <= {"invalid_request_error"}
    assert "failed" not in [e["response"]["status"] for e in events if "response" in e]
    eventually(lambda: server.load()["requests"] == 0)
