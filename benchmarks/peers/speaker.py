"""A user of /v1/realtime, whose microphone sends 20 ms of sound every 20 ms."""

import asyncio
import base64
import json
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

import numpy as np
from websockets.asyncio.client import ClientConnection, connect

from omnistage import Audio

RATE, PIECE_S = 24_000, 0.02
_PIECE_BYTES = 2 * round(RATE * PIECE_S)


class Question(NamedTuple):
    """A recording, and the second at which its speech ends."""

    clip: Audio
    speech_end: float

    @classmethod
    def of(cls, speech: Audio) -> "Question":
        """The speech ends with the last 10 ms that are within 40 dB of the loudest."""
        samples = np.pad(speech.mono(RATE), (RATE // 4, RATE // 10))
        levels = samples[: len(samples) // 240 * 240].reshape(-1, 240).std(axis=1)
        return cls(
            Audio(samples, RATE), (np.flatnonzero(levels > levels.max() / 100)[-1] + 1) / 100
        )


class Turn(NamedTuple):
    """One question and its answer. The first two times count from the end of the speech."""

    wait: float  # Until the server has said that the turn is over.
    latency: float  # Until the answer's first sound.
    gaps: float  # The silence within the answer, for a player that starts at its first sound.
    played_at: float  # When that player ends, on `perf_counter`.
    transcript: str
    answer: str


class Speaker:
    """Asks one question at a time. Between them, its microphone sends silence."""

    def __init__(self, socket: ClientConnection) -> None:
        self._socket = socket
        self._pieces: deque[bytes] = deque()
        self._next_began = time.perf_counter()  # When the next piece's recording begins.

    async def record(self) -> None:
        while True:
            piece = self._pieces.popleft() if self._pieces else b""
            self._next_began += PIECE_S
            await asyncio.sleep(self._next_began - time.perf_counter())
            audio = base64.b64encode(piece.ljust(_PIECE_BYTES, b"\0")).decode()
            await self._socket.send(
                json.dumps({"type": "input_audio_buffer.append", "audio": audio})
            )

    async def ask(self, question: Question) -> Turn:
        """Speak, and return once the whole answer has arrived."""
        data, ended = question.clip.pcm().tobytes(), self._next_began + question.speech_end
        self._pieces += (data[at : at + _PIECE_BYTES] for at in range(0, len(data), _PIECE_BYTES))
        wait = latency = gaps = played_at = 0.0
        heard = []
        while True:
            event = json.loads(await asyncio.wait_for(self._socket.recv(), 120))
            now = time.perf_counter()
            match event["type"].rpartition(".")[::2]:
                case "input_audio_buffer", "speech_stopped":
                    wait = now - ended
                case "conversation.item.input_audio_transcription", "completed":
                    heard.append(event["transcript"])
                case "response.output_audio", "delta":
                    latency = latency or now - ended
                    gaps += max(0, now - played_at) if played_at else 0
                    played_at = max(played_at, now) + len(event["delta"]) * 3 / 8 / RATE
                case "response", "done" if event["response"]["status"] in (
                    "completed",
                    "incomplete",
                ):
                    answer = event["response"]["output"][0]["content"][0]["transcript"]
                    return Turn(wait, latency, gaps, played_at, " ".join(heard), answer)
                case ("response", "done") | (_, "error"):
                    raise SystemExit(f"the server did not answer: {event}")


@asynccontextmanager
async def conversation(port: int) -> AsyncIterator[Speaker]:
    async with connect(f"ws://127.0.0.1:{port}/v1/realtime", proxy=None) as socket:
        speaker = Speaker(socket)
        recording = asyncio.create_task(speaker.record())
        try:
            yield speaker
        finally:
            recording.cancel()
