"""The soak's client of the Realtime API."""

import base64
import json
import random
from typing import Any

from websockets.asyncio.client import ClientConnection, connect

from ..chaos.model import random_words
from .clients import Shared, check_speech, pcm_of
from .reference import Wrong, expect


async def converse(shared: Shared, draws: random.Random) -> None:
    """Hold a few typed or spoken turns. Some sessions then lose their connection mid-answer."""
    url = f"ws://127.0.0.1:{shared.port}/v1/realtime?model=talk"
    async with connect(url, proxy=None) as socket:
        if draws.random() < 0.5:  # The others' sound also goes through the speech detector.
            await _send(
                socket, "session.update", session={"audio": {"input": {"turn_detection": None}}}
            )
        said = []
        for _ in range(draws.randint(1, 3)):
            said.append(question := random_words(draws, 6, 12))
            if draws.random() < 0.5:
                content = [{"type": "input_text", "text": question}]
                item = {"type": "message", "role": "user", "content": content}
                await _send(socket, "conversation.item.create", item=item)
            else:
                sound = base64.b64encode(pcm_of(question)).decode()
                await _send(socket, "input_audio_buffer.append", audio=sound)
                await _send(socket, "input_audio_buffer.commit")
            await _send(socket, "response.create")
            events = await _until(socket, "response.done")
            expect(events[-1]["response"]["status_details"]["reason"], "max_output_tokens")
            answer = "".join(_deltas(events, "output_audio_transcript"))
            shared.reference.check(" ".join(said), answer, 8)
            check_speech(b"".join(map(base64.b64decode, _deltas(events, "output_audio"))), answer)
            said.append(answer)
        if draws.random() < 0.3:
            await _send(socket, "response.create", response={"max_output_tokens": 500})
            await _until(socket, "response.created")
            socket.transport.abort()


async def _send(socket: ClientConnection, kind: str, **fields: Any) -> None:
    await socket.send(json.dumps({"type": kind, **fields}))


async def _until(socket: ClientConnection, last: str) -> list[Any]:
    events: list[Any] = []
    while not events or events[-1]["type"] != last:
        events.append(json.loads(await socket.recv()))
        if events[-1]["type"] == "error":
            raise Wrong(str(events[-1]["error"]))
    return events


def _deltas(events: list[Any], name: str) -> list[str]:
    return [event["delta"] for event in events if event["type"] == f"response.{name}.delta"]
