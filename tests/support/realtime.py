"""A client of /v1/realtime that validates every event against the openai package's types."""

import base64
import json
from contextlib import contextmanager

from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter
from websockets.sync.client import connect

_EVENTS = TypeAdapter(RealtimeServerEvent)


class Client:
    def __init__(self, socket):
        self.socket = socket
        (self.created,) = self.until("session.created")

    def send(self, type, **fields):
        self.socket.send(json.dumps({"type": type, **fields}))

    def until(self, last):
        """Return the events up to the first of this type. Any other error fails the test."""
        events = []
        while not events or events[-1]["type"] != last:
            _EVENTS.validate_json(text := self.socket.recv(60), strict=True)
            events.append(json.loads(text))
            assert events[-1]["type"] != "error" or last == "error", text
        return events

    def ask(self, type, answer, **fields):
        self.send(type, **fields)
        return self.until(answer)[-1]

    def update(self, **session):
        return self.ask("session.update", "session.updated", session=session)

    def say(self, clip):
        self.send("input_audio_buffer.append", audio=b64(clip.pcm().tobytes()))

    def type(self, text, role="user", previous=None, **fields):
        item = message(text, role) | fields
        create = "conversation.item.create", "conversation.item.done"
        return self.ask(*create, item=item, previous_item_id=previous)

    def respond(self, **response):
        self.send("response.create", response=response)
        return self.until("response.done")

    def retrieve(self, id):
        return self.ask("conversation.item.retrieve", "conversation.item.retrieved", item_id=id)[
            "item"
        ]


def route(server):
    return f"{server.url.replace('http', 'ws', 1)}/v1/realtime"


def socket_of(server, query="", **options):
    return connect(route(server) + query, proxy=None, close_timeout=1, **options)


@contextmanager
def realtime(server, query="", **options):
    with socket_of(server, query, **options) as socket:
        yield Client(socket)


def message(text, role="user"):
    kind = "output_text" if role == "assistant" else "input_text"
    return {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}


def b64(data):
    return base64.b64encode(data).decode()


def deltas(events, name):
    return [event["delta"] for event in events if event["type"] == f"response.{name}.delta"]


def sound(events):
    return b"".join(map(base64.b64decode, deltas(events, "output_audio")))
