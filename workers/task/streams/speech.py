"""Streams a generator's sound while its codes are being made."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ....transport.values.audio import Audio
from ...model.merged.steps import SteppedCall
from ...model.parking import ParkedCall
from ...runtime.device.memory import is_out_of_memory
from .codec import Decode, Recording, Unstreamable, Windows, begins_with, windows_of

FIRST_CHUNK_S = 0.16
# A chunk is a quarter of the sound so far. So even a codec that needs all earlier frames decodes
# each only about five times, and a generator that runs at 1.25 times real time leaves no gap.
_GROWTH = 4
_EXAMPLE_TOKENS = (8, 40)  # The second is for a model that delays some codebooks.


class Speech(Recording):
    """Gives `send` each chunk of one request's sound. See `codec.py` for `windows`."""

    field = "audio"

    def __init__(self, windows: Windows | None, rate: int, send: Callable[[Audio], None]) -> None:
        super().__init__()
        self._windows, self._rate, self._send = windows, rate, send
        self._chunks: list[Tensor] = []
        self._frames_sent = self._samples_sent = 0  # A codec may drop a few samples.

    def on_decode(self, decode: Decode) -> None:
        if self._windows is None:
            self._add(decode.samples)

    def on_forward(self, model: nn.Module, arguments: dict[str, Any]) -> None:
        if (windows := self._windows) is None:
            return
        name, sent = windows.layout.name, self._frames_sent
        super().on_forward(model, {name: arguments.get(name)})
        frames = self.frames.get(name, [])
        if frames and frames[0].shape != frames[-1].shape:  # Without a cache, all are fed again.
            return
        known = len(frames) - int(windows.layout.delays.max())
        least = max(FIRST_CHUNK_S * self._rate / windows.hop, min(sent / _GROWTH, windows.behind))
        if (end := known - windows.ahead) - sent < least:
            return
        start = int(max(0, sent - windows.behind))
        codes = windows.layout.codes(frames, start, known)
        if codes.max() < windows.size:
            # As a call of its own, the decode shares no layer, so a retry repeats it bit for bit.
            samples = ParkedCall(lambda: windows.decode(codes)).resume()
            if not sent:
                samples[:, : windows.fade.shape[1]] *= windows.fade
            first = self._samples_sent - start * windows.hop
            self._add(samples[:, first : (end - start) * windows.hop])
            self._frames_sent = end

    def finish(self, whole: Audio) -> bool:
        """Send the rest of the sound, and return whether it began as the chunks did."""
        samples = torch.as_tensor(whole.samples).reshape(whole.channels, -1)
        sent = torch.cat([samples[:, :0], *self._chunks], 1)
        if sent.shape[1] < samples.shape[1]:
            self._add(samples[:, sent.shape[1] :])
        return begins_with(samples, sent)

    def _add(self, samples: Tensor) -> None:
        self._chunks.append(samples)
        self._samples_sent += samples.shape[1]
        self._send(Audio(samples.squeeze(0), self._rate))


def check_streaming(model: Any, speak: Callable[[int], Audio]) -> tuple[Windows | None, int]:
    """Return a `Speech`'s windows and rate, or raise `Unstreamable`.

    `speak` serves a short text, in at most the given number of tokens."""

    class Example(Recording):
        def on_loop(self, looping: nn.Module) -> None:
            if looping is not model and not hasattr(model, "talker"):
                raise Unstreamable("its codes are made in several passes")
            super().on_loop(looping)

    for tokens in _EXAMPLE_TOKENS:
        call = SteppedCall(partial(speak, tokens), [torch.default_generator], 0)
        recording = call.observer = Example()
        while not call.dead:
            call.resume()
        try:
            if call.failure:
                raise call.failure
            sound = torch.as_tensor(call.result.samples).reshape(call.result.channels, -1)
            return windows_of(recording, sound), call.result.sample_rate
        except Exception as error:
            if is_out_of_memory(error):
                raise
            why = error if isinstance(error, Unstreamable) else f"an example raised {error!r}"
    raise Unstreamable(why)
