"""Buffers one session's sound, and cuts its turns out."""

import asyncio
from typing import Protocol

import numpy as np

from ....transport.errors import InvalidRequest, OmniError, Overloaded
from ....transport.values.audio import Audio, finite
from .detector import Detector, Samples, Stream
from .endpoints import FRAME, RATE, Endpoints, TurnDetection

_KEPT_S = 12  # Between turns, for the padding and for a commit of speech that was too faint.
_EARLY_S = 30  # Each pause transcribes the whole turn, so the pauses of a longer one are ignored.
_MAX_WAITING_S = 4 * 3600
_LOWEST_RATE, _SAMPLE_BYTES = 4000, 4


class Hearer(Protocol):
    """Learns of the turns. Times count the seconds of sound since the start."""

    def on_start(self, at: float) -> None: ...

    def on_pause(self, clip: Audio) -> None:
        """The turn may be over. If so, `on_stop` will bring the same clip."""

    def on_resume(self) -> None: ...
    def on_stop(self, clip: Audio, at: float) -> None: ...
    def on_error(self, error: OmniError) -> None: ...


class Microphone:
    """Holds the sound since the last turn, at 16 kHz."""

    def __init__(self, detector: Detector, hearer: Hearer, max_seconds: float) -> None:
        self._detector, self._hearer, self._max_seconds = detector, hearer, max_seconds
        self._stream = Stream(self._on_sound, hearer.on_error)
        self._detection: TurnDetection | None = None
        self._endpoints = Endpoints()
        self._buffer = bytearray()
        self._offset = self._position = 0  # Of the buffer's first sample, and the last frame's end.
        self._turn_start = 0
        self._pause_told = False

    @property
    def speaking(self) -> bool:
        return self._endpoints.speaking

    @property
    def seconds(self) -> float:
        """The length of all the sound that has been examined."""
        return (self._offset + self._buffered) / RATE

    @property
    def waiting_s(self) -> float:
        """The seconds of sound that the detector has yet to examine."""
        return self._stream.waiting_s

    def detect(self, detection: TurnDetection | None) -> None:
        self._detection, self._stream.detects = detection, detection is not None
        if detection is None:
            self._endpoints.reset()

    def send(self, audio: Audio) -> asyncio.Future[None]:
        if not isinstance(audio, Audio):
            kind = type(audio).__name__
            raise InvalidRequest(f"expected Audio(samples, sample_rate), got a {kind}")
        if audio.sample_rate < _LOWEST_RATE:
            raise InvalidRequest(f"sample_rate: speech needs at least {_LOWEST_RATE} Hz")
        try:
            audio = Audio(finite(audio.samples, "audio").copy(), audio.sample_rate)
        except ValueError as error:
            raise InvalidRequest(str(error)) from None
        waiting = self.waiting_s + audio.seconds
        if self._detection is None and waiting + self._buffered / RATE > self._max_seconds:
            limit = f"sessions.max_speech_seconds, which is {self._max_seconds:g}"
            raise InvalidRequest(f"the turn would exceed {limit}; commit or clear it first")
        if waiting > _MAX_WAITING_S:
            raise Overloaded("over 4 hours of audio wait for turn detection; await `send`")
        return self._detector.send(self._stream, audio)

    async def caught_up(self) -> None:
        """Wait until all the sound that was sent has been examined."""
        if self._stream.unfinished:
            await self._detector.send(self._stream, Audio(np.zeros(0), RATE))

    def take(self) -> Audio:
        """End the turn now, and return its sound, or all that is buffered if none was detected."""
        end = self._offset + self._buffered
        clip = self._clip(self._turn_start if self.speaking else self._offset, end)
        self._endpoints.reset()
        self._forget(end)
        return clip

    def close(self) -> None:
        self._detector.remove(self._stream)
        self._buffer.clear()

    @property
    def _buffered(self) -> int:
        return len(self._buffer) // _SAMPLE_BYTES

    def _on_sound(self, samples: Samples, probabilities: list[float]) -> None:
        self._buffer += samples.data
        endpoints = self._endpoints
        for probability in probabilities:
            self._position += FRAME
            if self._detection:
                self._on_frame(probability, self._detection)
        if self._detection and not self.speaking:
            self._forget(self._position - _KEPT_S * RATE)
        # A pause is worth telling only if the sound that would end it is not here already.
        is_short = endpoints.end - self._turn_start <= _EARLY_S * RATE
        if endpoints.paused and is_short and not (self._pause_told or self._stream.waiting):
            self._pause_told = True
            self._hearer.on_pause(self._clip(self._turn_start, endpoints.end))

    def _on_frame(self, probability: float, detection: TurnDetection) -> None:
        endpoints, position = self._endpoints, self._position
        change = endpoints.add(probability, position, detection)
        if (
            self.speaking
            and change != "start"
            and position - self._turn_start >= self._max_seconds * RATE
        ):
            endpoints.reset()
            change = "stop"
        if change == "start":
            self._turn_start = max(self._offset, endpoints.start - round(detection.padding * RATE))
            self._pause_told = False
            self._hearer.on_start(self._turn_start / RATE)
        elif change == "resume" and self._pause_told:
            self._pause_told = False
            self._hearer.on_resume()
        elif change == "stop":
            clip = self._clip(self._turn_start, end := min(endpoints.end, position))
            self._forget(end)
            self._hearer.on_stop(clip, position / RATE)

    def _clip(self, start: int, end: int) -> Audio:
        first, last = (_SAMPLE_BYTES * (at - self._offset) for at in (start, end))
        return Audio(np.frombuffer(self._buffer[first:last], np.float32), RATE)

    def _forget(self, until: int) -> None:
        if until > self._offset:
            del self._buffer[: _SAMPLE_BYTES * (until - self._offset)]
            self._offset = until
