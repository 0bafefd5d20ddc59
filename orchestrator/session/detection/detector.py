"""Runs silero's voice activity model on a thread, in one batch for all the sessions that listen."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....transport.errors import ConfigError, OmniError
from ....transport.values.audio import Audio, Resampler
from ...pool.faults import reported
from .endpoints import FRAME, RATE

Samples = NDArray[np.float32]
_CONTEXT = 64  # The model reads this many samples from before each frame.
_SLICE_S = 1  # Of each stream in one round, so that a whole file does not hold up the microphones.
# Microphones' pieces arrive at different moments, and a round for each would cost several times as
# much. So the next round waits this long for each other open stream, up to a limit.
_GATHER_S, _MAX_GATHER_S = 0.0005, 0.016


class Stream:
    """One session's sound on its way through the detector.

    `on_sound` gets the next samples, at 16 kHz, and the probability of speech in each frame that
    they complete. Unless `detects` is set, the model is skipped and the probabilities are 0."""

    def __init__(
        self,
        on_sound: Callable[[Samples, list[float]], None],
        on_error: Callable[[OmniError], None],
    ) -> None:
        self.on_sound, self.on_error = on_sound, on_error
        self.detects = True
        self.waiting: deque[tuple[Audio, asyncio.Future[None] | None]] = deque()
        # These two also count the pieces that are on the thread.
        self.waiting_s, self.unfinished = 0.0, 0
        # Only the thread uses these.
        self.resampler = Resampler(RATE)
        self.rest = np.zeros(_CONTEXT, np.float32)  # The context, and an unfinished frame.
        self.state = np.zeros((2, 128), np.float32)


class Detector:
    """Takes whatever sound has arrived from all streams, and examines it in one round."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "omnistage-vad")
        self._model: Any = None
        self._open: set[Stream] = set()
        self._task: asyncio.Task[None] | None = None

    async def load(self) -> None:
        if self._model is None:
            await asyncio.get_running_loop().run_in_executor(self._thread, self._load)

    def send(self, stream: Stream, audio: Audio) -> asyncio.Future[None]:
        """Queue sound. The future is done once `on_sound` has had all of it."""
        done: asyncio.Future[None] = asyncio.Future()
        size, length = _SLICE_S * audio.sample_rate, audio.samples.shape[-1]
        for start in range(0, length or 1, size):
            piece = Audio(audio.samples[..., start : start + size], audio.sample_rate)
            stream.unfinished += 1
            stream.waiting.append((piece, done if start + size >= length else None))
        stream.waiting_s += audio.seconds
        self._open.add(stream)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run())
        return done

    def remove(self, stream: Stream) -> None:
        self._open.discard(stream)
        stream.on_sound = lambda samples, probabilities: None
        while stream.waiting:
            stream.unfinished -= 1
            _settle(stream.waiting.popleft()[1])

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    async def _run(self) -> None:
        loop = asyncio.get_running_loop()
        while taken := {stream: _take(stream) for stream in self._open if stream.waiting}:
            pieces = {stream: [piece for piece, _ in each] for stream, each in taken.items()}
            try:
                results = await loop.run_in_executor(self._thread, self._examine, pieces)
            except Exception as error:
                results = dict.fromkeys(taken, error)
            for stream, result in results.items():
                stream.unfinished -= len(pieces[stream])
                stream.waiting_s -= sum(piece.seconds for piece in pieces[stream])
                try:
                    if isinstance(result, Exception):
                        raise result
                    stream.on_sound(*result)
                except Exception as error:  # The other sessions go on.
                    stream.on_error(reported(error))
                for _, done in taken[stream]:
                    _settle(done)
            if (others := len(self._open) - 1) > 0 and not any(each.waiting for each in taken):
                await asyncio.sleep(min(others * _GATHER_S, _MAX_GATHER_S))

    # On the thread.

    def _load(self) -> None:
        # Importing silero_vad would import torch, and limit the whole process to one thread of it.
        if (package := find_spec("silero_vad")) is None or package.origin is None:
            raise ConfigError("live audio needs the package silero-vad: pip install silero-vad")
        import av  # noqa: F401  # It is slow to import, and the first piece of sound needs it.
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        file = Path(package.origin).parent / "data/silero_vad.onnx"
        self._model = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])

    def _examine(self, pieces: dict[Stream, list[Audio]]) -> dict[Stream, Any]:
        results: dict[Stream, tuple[Samples, list[float]]] = {}
        for stream, clips in pieces.items():
            rows = (stream.resampler.add(c.mono(c.sample_rate), c.sample_rate) for c in clips)
            results[stream] = np.concatenate([*rows]), []
            stream.rest = np.concatenate([stream.rest, results[stream][0]])
        while streams := [stream for stream in pieces if len(stream.rest) >= _CONTEXT + FRAME]:
            found = self._probabilities([stream for stream in streams if stream.detects])
            for stream in streams:
                results[stream][1].append(found.get(stream, 0.0))
                stream.rest = stream.rest[FRAME:]
        return results

    def _probabilities(self, streams: list[Stream]) -> dict[Stream, float]:
        """Run the model on the next frame of each stream."""
        if not streams:
            return {}
        inputs = {
            "input": np.stack([stream.rest[: _CONTEXT + FRAME] for stream in streams]),
            "state": np.stack([stream.state for stream in streams], axis=1),
            "sr": np.array(RATE, np.int64),
        }
        probabilities, states = self._model.run(None, inputs)
        for at, stream in enumerate(streams):
            stream.state = states[:, at].copy()
        return dict(zip(streams, probabilities[:, 0].tolist(), strict=True))


def _take(stream: Stream) -> list[tuple[Audio, asyncio.Future[None] | None]]:
    taken, seconds = [], 0.0
    while stream.waiting and seconds < _SLICE_S:
        taken.append(stream.waiting.popleft())
        seconds += taken[-1][0].seconds
    return taken


def _settle(done: asyncio.Future[None] | None) -> None:
    if done is not None and not done.done():
        done.set_result(None)
