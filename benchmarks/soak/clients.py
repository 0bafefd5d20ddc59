"""The soak's HTTP clients. Each makes a few calls, and raises if an answer is not the right one."""

import asyncio
import base64
import io
import json
import random
import wave
import zlib
from collections import Counter, deque
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from httpx2 import AsyncClient, Response
from PIL import Image

from omnistage import Audio

from ..chaos.model import random_words
from ..chaos.steps import paint
from .reference import Reference, Wrong, expect
from .steps import RATE, hear, speak

CHAT = "/v1/chat/completions"
# What the clients count once a bounded store or cache is in use, or has filled.
FILLED = ("evicted pictures", "evicted responses", "reused prefixes", "reused results")
MALFORMED = [
    (CHAT, b'{"model": "chat", "messages": [', 400),
    (CHAT, b"\xff\xfe", 400),
    (CHAT, b'{"model": "chat", "messages": 7}', 400),
    (CHAT, b'{"model": "nobody-%d", "messages": [{"role": "user", "content": "w1"}]}', 404),
    ("/v1/responses", b'{"model": "chat", "input": "w1", "unknown_%d": 1}', 400),
    ("/v1/images/generations", b'{"model": "pictures", "prompt": "sea", "size": "%dx"}', 400),
    ("/v1/embeddings", b'{"model": "vectors", "input": []}', 400),
    ("/v1/generate", b"[" * 200, 400),
    ("/v1/nothing/%d", b"{}", 404),
]


@dataclass
class Shared:
    """What all clients of a run have in common."""

    port: int
    reference: Reference
    counts: Counter[str]
    # For each store, the paths of its latest entries, which are more than it can hold.
    stored: dict[str, deque[str]] = field(default_factory=dict)


def pcm_of(text: str) -> bytes:
    return speak(text).pcm().tobytes()


def check_speech(pcm: bytes, text: str) -> None:
    """Spaces do not count, since a text is spoken in pieces."""
    heard = hear(Audio(np.frombuffer(pcm, np.int16) / 32768, RATE))
    expect(heard.replace(" ", ""), text.replace(" ", ""))


async def _events(response: Response) -> AsyncIterator[Any]:
    expect(response.status_code, 200)
    async for line in response.aiter_lines():
        if line.startswith("data: {"):
            yield json.loads(line.removeprefix("data: "))


def _ok(response: Response) -> Response:
    if response.status_code != 200:
        raise Wrong(f"{response.url.path} answered {response.status_code}: {response.text:.300}")
    return response


def _pixels(png: bytes) -> Any:
    return np.asarray(Image.open(io.BytesIO(png)), int)


class Client:
    """One client, with its own random choices. Each public method is one kind of client."""

    def __init__(self, shared: Shared, http: AsyncClient, draws: random.Random) -> None:
        self._shared, self._http, self._draws = shared, http, draws
        self._check = shared.reference.check

    def _words(self) -> str:
        """Return a prompt. One in five is from a small set, so that caches also have hits."""
        repeats = self._draws.random() < 0.2
        return random_words(
            random.Random(self._draws.randrange(3)) if repeats else self._draws, 2, 30
        )

    def _chat(self, *contents: str, **fields: Any) -> dict[str, Any]:
        roles = ["user", "assistant"] * len(contents)
        messages = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]
        return {"model": "chat", "messages": messages, **fields}

    async def _post(self, path: str, **body: Any) -> Any:
        return _ok(await self._http.post(path, json=body)).json()

    async def _stream(self, path: str, **body: Any) -> list[Any]:
        async with self._http.stream("POST", path, json=body | {"stream": True}) as response:
            return [event async for event in _events(response)]

    async def _check_evicted(self, store: str, path: str) -> None:
        """Note a new entry of a store, and check that one from long before has gone."""
        paths = self._shared.stored.setdefault(store, deque())
        paths.append(path)
        if len(paths) > 50:  # An entry counts for 2 KiB at least, and a store has 96 KiB.
            expect((await self._http.get(paths.popleft())).status_code, 410)
            self._shared.counts[f"evicted {store}"] += 1

    async def chat(self) -> None:
        contents: list[str] = []
        for _ in range(2):
            contents.append(self._words())
            length = self._draws.randint(1, 16)
            answer = await self._post(CHAT, **self._chat(*contents, max_tokens=length))
            self._check(
                " ".join(contents), text := answer["choices"][0]["message"]["content"], length
            )
            contents.append(text)
            if answer["usage"]["prompt_tokens_details"]["cached_tokens"]:
                self._shared.counts["reused prefixes"] += 1

    async def streamed_chat(self) -> None:
        prompt, length = self._words(), self._draws.randint(1, 24)
        chunks = await self._stream(CHAT, **self._chat(prompt, max_tokens=length))
        choices = [chunk["choices"][0] for chunk in chunks]
        self._check(prompt, "".join(each["delta"].get("content") or "" for each in choices), length)
        expect(choices[-1]["finish_reason"], "length")

    async def responses(self) -> None:
        first, second, path = self._words(), self._words(), "/v1/responses"
        answer = await self._post(path, model="chat", input=first)
        self._check(first, text := answer["output"][0]["content"][0]["text"], 8)
        events = await self._stream(
            path, model="chat", input=second, previous_response_id=answer["id"]
        )
        deltas = [each["delta"] for each in events if each["type"] == "response.output_text.delta"]
        self._check(f"{first} {text} {second}", "".join(deltas), 8)
        await self._check_evicted("responses", f"{path}/{answer['id']}")

    async def images(self) -> None:
        """Ask for a stored picture, and then for one that its seed must recreate."""
        scene = self._draws.choice(["night sky over sea", "noon sky over desert"])
        body = {"model": "pictures", "prompt": f"{scene} {self._words()}"}
        path = "/v1/images/generations"
        (stored,) = (await self._post(path, **body, response_format="url"))["data"]
        first = _pixels(_ok(await self._http.get(stored["url"])).content)
        (again,) = (await self._post(path, **body, seed=stored["seed"]))["data"]
        expect(first.shape, (32, 32, 3))
        if np.abs(first - _pixels(base64.b64decode(again["b64_json"]))).max() > 1:
            raise Wrong("a picture's seed gave another picture")
        await self._check_evicted("pictures", stored["url"])

    async def embeddings(self) -> None:
        texts = [self._words() for _ in range(self._draws.randint(1, 3))]
        answer = await self._post("/v1/embeddings", model="vectors", input=texts)
        for text, each in zip(texts, answer["data"], strict=True):
            if not np.allclose(
                each["embedding"], self._shared.reference.embedding(text), atol=1e-3
            ):
                raise Wrong(f"the embedding of {text!r} is not the stock model's")

    async def speech(self) -> None:
        body = {"model": "talk", "input": self._words(), "response_format": "pcm"}
        check_speech(
            _ok(await self._http.post("/v1/audio/speech", json=body)).content, body["input"]
        )

    async def transcription(self) -> None:
        text, file = self._words(), io.BytesIO()
        with wave.open(file, "wb") as sound:
            sound.setparams((1, 2, RATE, 0, "NONE", ""))
            sound.writeframes(pcm_of(text))
        form: Any = {"data": {"model": "talk"}, "files": {"file": ("sound.wav", file.getvalue())}}
        expect(_ok(await self._http.post("/v1/audio/transcriptions", **form)).json()["text"], text)

    async def generate(self) -> None:
        """Run the graph with calls, shared memory and the result cache."""
        prompt = self._words()
        if self._draws.random() < 0.5:
            answer = await self._post("/v1/generate", model="chat", inputs=prompt)
            outputs = answer["outputs"]
        else:
            *events, answer = await self._stream("/v1/generate", model="chat", inputs=prompt)
            outputs = {e["stage"]: e["output"] for e in events if e["type"] == "stage_ended"}
        self._check(prompt, text := outputs["writer"]["text"], 8)
        words = text.split()[0], text.split()[-1]
        for word, (caption, *values) in zip(words, outputs["branch"]["value"], strict=True):
            self._check(word, caption, 3)
            (picture,) = paint([caption])
            expect(values, [len(picture), zlib.crc32(picture)])
        self._shared.counts["reused results"] += answer["stats"]["judge"]["reused"]

    async def status(self) -> None:
        expect(_ok(await self._http.get("/health")).json()["status"], "ready")
        if "omnistage_requests_held" not in _ok(await self._http.get("/metrics")).text:
            raise Wrong("/metrics lacks omnistage_requests_held")

    async def malformed(self) -> None:
        """Send a bad call. Its names vary, so that a table of those seen would grow."""
        path, body, status = self._draws.choice(MALFORMED)
        number = str(self._draws.getrandbits(32))
        response = await self._http.post(
            path.replace("%d", number), content=body.replace(b"%d", number.encode())
        )
        expect((path, response.status_code, [*response.json()]), (path, status, ["error"]))

    async def leaving_mid_stream(self) -> None:
        prompt, text = self._words(), ""
        body = self._chat(prompt, max_tokens=500, stream=True)
        async with self._http.stream("POST", CHAT, json=body) as response:
            async for chunk in _events(response):
                text += chunk["choices"][0]["delta"].get("content") or ""
                if len(text.split()) >= 3:
                    break
        self._check(prompt, text, max(3, len(text.split())))

    async def leaving_mid_body(self) -> None:
        _, writer = await asyncio.open_connection("127.0.0.1", self._shared.port)
        writer.write(b"POST %s HTTP/1.1\r\nHost: localhost\r\n" % CHAT.encode())
        writer.write(b'Content-Length: 9999\r\n\r\n{"model": "chat"')
        await asyncio.sleep(0.1)
        writer.close()
        await writer.wait_closed()

    async def slow_reader(self) -> None:
        """Read about 6 MB of speech, which is more than the sockets hold, after a pause."""
        text = " ".join(f"{random_words(self._draws, 40, 50)}." for _ in range(64))
        body, pieces = {"model": "talk", "input": text, "response_format": "pcm"}, []
        async with self._http.stream("POST", "/v1/audio/speech", json=body) as response:
            expect(response.status_code, 200)
            await asyncio.sleep(1)
            async for piece in response.aiter_bytes(2**18):
                pieces.append(piece)
                await asyncio.sleep(0.02)
        check_speech(b"".join(pieces), text)
